//! Send WQEs, their doorbell records and their doorbells, on every transport.

use bareverbs::mlx5::wqe::{
    AddressVector, Atomic, Data, KeyChange, Opcode, Piece, RemoteAddress, Request, Wqe, flag,
};
use bareverbs::uverbs::GidKind;
use bareverbs::uverbs::abi::verbs::QpDestination;
use zerocopy::IntoBytes;

use super::*;

fn request(vector: &Value) -> Request {
    let mut request = Request::new(match vector["op"].as_str().unwrap() {
        "send" => Opcode::Send,
        "send_imm" => Opcode::SendWithImmediate,
        "write" => Opcode::Write,
        "write_imm" => Opcode::WriteWithImmediate,
        "read" => Opcode::Read,
        "cas" => Opcode::CompareSwap,
        "faa" => Opcode::FetchAdd,
        "send_inv" => Opcode::SendWithInvalidate,
        "bind" | "local_inv" => Opcode::Umr,
        other => panic!("unknown operation {other}"),
    });
    let flags = [("signaled", flag::COMPLETION), ("solicited", flag::SOLICITED), ("fence", flag::FENCE)];
    request.flags = flags.iter().filter(|(name, _)| vector[name] == true).map(|(_, bit)| bit).sum();
    request.immediate =
        ["imm", "invalidate_rkey", "window_rkey"].iter().map(|key| number(&vector[key]) as u32).sum();
    request.remote = RemoteAddress::new(number(&vector["remote_addr"]), number(&vector["rkey"]) as u32);
    request.atomic = Atomic {
        swap_or_add: (number(&vector["swap"]) | number(&vector["add"])).into(),
        compare: number(&vector["compare"]).into(),
    };
    request
}

/// The requests of a vector, with the fence that the provider asks of whoever posts behind a UMR.
fn requests(vector: &Value) -> Vec<(&Value, Request)> {
    let mut after_umr = false;
    let fenced = |one| {
        let mut request = request(one);
        if std::mem::replace(&mut after_umr, request.opcode == Opcode::Umr)
            && request.flags & flag::FENCE == 0
        {
            request.flags |= flag::SMALL_FENCE;
        }
        (one, request)
    };
    vector["requests"].as_array().unwrap().iter().map(fenced).collect()
}

fn key_change(one: &Value) -> Option<KeyChange> {
    let (key, variant, rights) =
        (request(one).immediate, number(&one["new_rkey"]) as u8, number(&one["rights"]) as u32);
    match one["op"].as_str()? {
        "bind" => Some(KeyChange::Bind { key, variant, memory: segments(&one["sges"])[0], rights }),
        "local_inv" => Some(KeyChange::Invalidate { key }),
        _ => None,
    }
}

fn address_vector(vector: &Value) -> Option<AddressVector> {
    let to = vector.get("ud")?;
    let byte = |key: &str| number(&to[key]) as u8;
    let path = QpDestination {
        dgid: known_bytes(&to["dgid"]).try_into().unwrap(),
        flow_label: number(&to["flow_label"]) as u32,
        dlid: number(&to["dlid"]) as u16,
        sgid_index: byte("sgid_index"),
        hop_limit: byte("hop_limit"),
        traffic_class: byte("traffic_class"),
        sl: byte("sl"),
        src_path_bits: byte("path_bits"),
        static_rate: byte("static_rate"),
        is_global: u8::from(to["global"] == true),
        ..Default::default()
    };
    let path = match to.get("dmac") {
        Some(mac) => AddressVector::new(&path, GidKind::RoceV2, known_bytes(mac).try_into().unwrap()),
        None => AddressVector::new(&path, GidKind::InfiniBand, [0; 6]),
    };
    let destination = number(&to["remote_qpn"]) as u32;
    Some(match to.get("dc_key") {
        Some(key) => path.to_dc_target(destination, number(key)),
        None => path.to_queue_pair(destination, number(&to["qkey"]) as u32),
    })
}

fn inline_runs(vector: &Value) -> Vec<Vec<u8>> {
    vector["sges"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|_| vector["inline"] == true)
        .map(|sge| known_bytes(&sge["data"]))
        .collect()
}

/// A single piece takes the register path if `as_list` is off, and the general one if it is on.
fn check_send(vector: &Value, as_list: bool) {
    let rig = Rig::new();
    let cq = rig.cq(1, CqeSize::Bytes64);
    let blocks = number(&vector["sq_blocks"]) as u32;
    let (requests, to) = (requests(vector), address_vector(vector));
    let windows = requests[0].1.opcode == Opcode::Umr;
    let max_inline_data = if windows { 300 } else { 400 };
    let mut qp =
        rig.qp(&cq, QpCapacities { max_send_wr: 4, max_inline_data, ..Default::default() }, |options| {
            (options.signal_all, options.transport, options.windows) =
                (vector["sig_all"] == true, transport(vector), windows);
        });
    assert_eq!(qp.handle.geometry().send_blocks, blocks);

    let (counter, doorbells, filler) =
        (number(&vector["counter"]), number(&vector["earlier_doorbells"]), Request::new(Opcode::Send));
    // SAFETY: the null device reads nothing, here and below.
    (doorbells..counter).for_each(|_| unsafe { qp.send.stage(&filler, Data::Inline(&[])) });
    // SAFETY: as above.
    (0..doorbells).for_each(|_| unsafe { qp.send.post(&filler, Data::Inline(&[])) });
    const STALE: u8 = 0xa5;
    fill(qp.send.ring_memory(), STALE);
    fill(rig.uar(1), STALE);

    let is_plain_and_alone = requests.len() == 1 && to.is_none() && !windows;
    for (one, request) in &requests {
        let (runs, segments) = (inline_runs(one), segments(&one["sges"]));
        let runs: Vec<&[u8]> = runs.iter().map(Vec::as_slice).collect();
        let data = match (&runs[..], &segments[..]) {
            ([bytes], _) if !as_list => Data::Inline(bytes),
            ([_, ..], _) => Data::InlinePieces(&runs),
            (_, [segment]) if !as_list => Data::Segment(*segment),
            _ => Data::Segments(&segments),
        };
        // SAFETY: as above.
        unsafe {
            match (key_change(one), &to) {
                (Some(change), _) => qp.send.stage_key_change(&change, request.flags),
                (_, Some(to)) => qp.send.stage_to(to, request, data),
                _ if is_plain_and_alone => qp.send.post(request, data),
                _ => qp.send.stage(request, data),
            }
        }
    }
    // SAFETY: as above.
    unsafe {
        match requests.len() {
            1 if is_plain_and_alone => {}
            1 => qp.send.ring_one(),
            _ => qp.send.ring(),
        }
    }

    let ring = snapshot(qp.send.ring_memory());
    assert_matches(vector, "wqe", ring.iter().copied().cycle().skip(counter as usize % blocks as usize * 64));
    assert_matches(vector, "dbrec", record(qp.send.doorbell_record(), 4));
    let (mut uar, offset) = (snapshot(rig.uar(1)), number(&vector["uar_offset"]) as usize);
    assert_matches(vector, "doorbell", uar.drain(offset..offset + bytes(&vector["doorbell"]).len()));
    assert!(uar.iter().all(|&byte| byte == STALE), "more than the doorbell was written for {vector}");
}

#[test]
fn sends_match() {
    for vector in &vectors("send") {
        check_send(vector, false);
        check_send(vector, true);
    }
}

fn decoded_key_change(wqe: &Wqe<'_>) -> Option<KeyChange> {
    let ((_, context), key) = (wqe.umr()?, wqe.control().immediate.get());
    if context.free != 0 {
        return Some(KeyChange::Invalidate { key });
    }
    let mut memory = DataSegment::default();
    memory.as_mut_bytes().copy_from_slice(&wqe.rest()[..size_of::<DataSegment>()]);
    assert_eq!((context.start, context.len.get()), (memory.address, u64::from(memory.len.get())));
    // The verbs number the rights write, read, atomic; the key context has read before write.
    let rights = [(0x20, 2), (0x10, 4), (0x40, 8)]
        .iter()
        .filter(|(bit, _)| context.access & bit != 0)
        .map(|(_, right)| right)
        .sum();
    Some(KeyChange::Bind { key, variant: context.qp_and_variant.get() as u8, memory, rights })
}

#[test]
fn sends_decode_to_their_inputs() {
    for vector in vectors("send") {
        let ring = known_bytes(&vector["wqe"]);
        let mut rest = &ring[..];
        for (one, expected) in requests(&vector) {
            let wqe = Wqe::parse(rest, transport(&vector).addressing()).unwrap();
            let flags = expected.flags | if vector["sig_all"] == true { flag::COMPLETION } else { 0 };
            assert_eq!(
                (
                    wqe.opcode(),
                    wqe.control().flags,
                    wqe.control().immediate.get(),
                    u64::from(wqe.control().qp_number())
                ),
                (expected.opcode, flags, expected.immediate, number(&vector["qpn"])),
                "{vector}"
            );
            assert_eq!(wqe.address_vector().copied(), address_vector(&vector), "{vector}");
            assert_eq!(decoded_key_change(&wqe), key_change(one), "{vector}");
            assert_eq!(wqe.remote().copied().unwrap_or_default(), expected.remote, "{vector}");
            assert_eq!(wqe.atomic().copied().unwrap_or_default(), expected.atomic, "{vector}");
            let (inline, segments) = (inline_runs(one).concat(), segments(&one["sges"]));
            let pieces: Vec<_> = match one["inline"] == true {
                _ if expected.opcode == Opcode::Umr => Vec::new(),
                true => (!inline.is_empty()).then_some(Piece::Inline(&inline)).into_iter().collect(),
                false => segments.iter().filter(|segment| !segment.is_empty()).map(Piece::Segment).collect(),
            };
            assert_eq!(wqe.pieces().collect::<Vec<_>>(), pieces, "{vector}");
            rest = &rest[usize::from(wqe.control().blocks()) * 64..];
        }
    }
}
