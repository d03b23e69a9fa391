//! The provider writes what libmlx5 writes. In the vectors, `..` is a byte that libmlx5 leaves alone.

use std::ptr::NonNull;
use std::sync::Arc;

use bareverbs::mlx5::wqe::{
    Addressing, Atomic, Data, DataSegment, Opcode, Piece, RemoteAddress, Request, Wqe, flag,
};
use bareverbs::mlx5::{self, CompletionQueue, Context, CqOptions, CqeSize, QpOptions, QueuePair, abi, cqe};
use bareverbs::uverbs::Object;
use bareverbs::uverbs::abi::ioctl::method;
use bareverbs::uverbs::abi::verbs::QpCapacities;
use bareverbs_tests::null::{CqWriter, NullDevice};
use serde_json::Value;
use zerocopy::{FromBytes, IntoBytes};

fn vectors(kind: &str) -> Vec<Value> {
    let all = include_str!("../../vectors/mlx5.jsonl")
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    all.filter(|vector| vector["kind"] == kind).collect()
}

fn number(value: &Value) -> u64 {
    let hex = || u64::from_str_radix(value.as_str()?.strip_prefix("0x")?, 16).ok();
    value.as_u64().or_else(hex).unwrap_or(0)
}

fn bytes(value: &Value) -> Vec<Option<u8>> {
    let pairs = value.as_str().unwrap().as_bytes().chunks(2);
    pairs.map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).ok()).collect()
}

fn known_bytes(value: &Value) -> Vec<u8> {
    bytes(value).into_iter().map(Option::unwrap_or_default).collect()
}

#[track_caller]
fn assert_matches(vector: &Value, field: &str, actual: impl IntoIterator<Item = u8>) {
    let expected = bytes(&vector[field]);
    let actual: Vec<_> =
        expected.iter().zip(actual).map(|(expected, actual)| expected.and(Some(actual))).collect();
    assert_eq!(actual, expected, "{field} of {vector}");
}

fn snapshot(memory: NonNull<[u8]>) -> Vec<u8> {
    // SAFETY: the tests pass live rings, records and UARs of the null device, which nothing else writes.
    unsafe { memory.as_ref() }.to_vec()
}

fn record(word: NonNull<u32>, len: usize) -> Vec<u8> {
    snapshot(NonNull::slice_from_raw_parts(word.cast(), len))
}

fn segments(list: &Value) -> Vec<DataSegment> {
    let segment = |sge: &Value| {
        DataSegment::new(number(&sge["addr"]), number(&sge["length"]) as u32, number(&sge["lkey"]) as u32)
    };
    list.as_array().unwrap().iter().map(segment).collect()
}

struct Rig {
    null: Arc<NullDevice>,
    context: Context,
    domain: Arc<Object>,
}

impl Rig {
    fn new() -> Self {
        let null = Arc::<NullDevice>::default();
        let context = Context::open(Arc::clone(&null) as _).unwrap();
        Self { domain: Arc::new(context.alloc_pd().unwrap().0), null, context }
    }

    fn cq(&self, capacity: u32, entry_size: CqeSize) -> CompletionQueue {
        let mut options = CqOptions::default();
        (options.request.capacity, options.entry_size) = (capacity, entry_size);
        CompletionQueue::new(&self.context, &options).unwrap()
    }

    fn qp(
        &self,
        cq: &CompletionQueue,
        capacities: QpCapacities,
        adjust: impl FnOnce(&mut QpOptions),
    ) -> QueuePair {
        let mut options = QpOptions::default();
        options.capacities = capacities;
        adjust(&mut options);
        QueuePair::new(&self.context, &self.domain, cq.handle(), cq.handle(), &options).unwrap()
    }

    fn uar(&self, index: usize) -> NonNull<[u8]> {
        let start = NonNull::new(self.null.log().uars[index] as *mut u8).unwrap();
        NonNull::slice_from_raw_parts(start, mlx5::uar::UAR_BYTES)
    }
}

fn fill(mut memory: NonNull<[u8]>, byte: u8) {
    // SAFETY: as in `snapshot`.
    unsafe { memory.as_mut() }.fill(byte);
}

fn request(vector: &Value) -> Request {
    let mut request = Request::new(match vector["op"].as_str().unwrap() {
        "send" => Opcode::Send,
        "send_imm" => Opcode::SendWithImmediate,
        "write" => Opcode::Write,
        "write_imm" => Opcode::WriteWithImmediate,
        "read" => Opcode::Read,
        "cas" => Opcode::CompareSwap,
        "faa" => Opcode::FetchAdd,
        other => panic!("unknown operation {other}"),
    });
    let flags = [("signaled", flag::COMPLETION), ("solicited", flag::SOLICITED), ("fence", flag::FENCE)];
    request.flags = flags.iter().filter(|(name, _)| vector[name] == true).map(|(_, bit)| bit).sum();
    request.immediate = number(&vector["imm"]) as u32;
    request.remote = RemoteAddress::new(number(&vector["remote_addr"]), number(&vector["rkey"]) as u32);
    request.atomic = Atomic {
        swap_or_add: (number(&vector["swap"]) | number(&vector["add"])).into(),
        compare: number(&vector["compare"]).into(),
    };
    request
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
    let capacities = QpCapacities { max_send_wr: blocks / 8, max_inline_data: 476, ..Default::default() };
    let mut qp = rig.qp(&cq, capacities, |options| options.signal_all = vector["sig_all"] == true);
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

    let requests = vector["requests"].as_array().unwrap();
    for one in requests {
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
            if requests.len() == 1 {
                qp.send.post(&request(one), data)
            } else {
                qp.send.stage(&request(one), data)
            }
        }
    }
    if requests.len() > 1 {
        // SAFETY: as above.
        unsafe { qp.send.ring() };
    }

    let ring = snapshot(qp.send.ring_memory());
    assert_matches(vector, "wqe", ring.iter().copied().cycle().skip(counter as usize % blocks as usize * 64));
    assert_matches(vector, "dbrec", record(qp.send.doorbell_record(), 4));
    let (mut uar, offset) = (snapshot(rig.uar(1)), number(&vector["uar_offset"]) as usize);
    assert_matches(vector, "doorbell", uar.drain(offset..offset + bytes(&vector["doorbell"]).len()));
    assert!(uar.iter().all(|&byte| byte == STALE), "more than the doorbell was written for {vector}");
}

fn connected_sends() -> Vec<Value> {
    let invalidates = |vector: &Value| {
        vector["requests"].as_array().unwrap().iter().any(|one| !one["invalidate_rkey"].is_null())
    };
    vectors("send").into_iter().filter(|vector| vector["qp_type"] == "rc" && !invalidates(vector)).collect()
}

#[test]
fn sends_match() {
    let sends = connected_sends();
    assert_eq!(sends.len(), 148);
    for vector in &sends {
        check_send(vector, false);
        check_send(vector, true);
    }
}

#[test]
fn sends_decode_to_their_inputs() {
    for vector in connected_sends() {
        let ring = known_bytes(&vector["wqe"]);
        let mut rest = &ring[..];
        for one in vector["requests"].as_array().unwrap() {
            let (wqe, expected) = (Wqe::parse(rest, Addressing::Connected).unwrap(), request(one));
            assert_eq!(
                (wqe.opcode(), wqe.control().immediate.get()),
                (expected.opcode, expected.immediate),
                "{vector}"
            );
            assert_eq!(wqe.remote().copied().unwrap_or_default(), expected.remote, "{vector}");
            assert_eq!(wqe.atomic().copied().unwrap_or_default(), expected.atomic, "{vector}");
            let (inline, segments) = (inline_runs(one).concat(), segments(&one["sges"]));
            let pieces: Vec<_> = match one["inline"] == true {
                true => (!inline.is_empty()).then_some(Piece::Inline(&inline)).into_iter().collect(),
                false => segments.iter().filter(|segment| !segment.is_empty()).map(Piece::Segment).collect(),
            };
            assert_eq!(wqe.pieces().collect::<Vec<_>>(), pieces, "{vector}");
            rest = &rest[usize::from(wqe.control().blocks()) * 64..];
        }
    }
}

#[test]
fn receives_match() {
    let receives = vectors("recv");
    assert_eq!(receives.len(), 9);
    for vector in &receives {
        let rig = Rig::new();
        let [entries, stride, counter, max_recv_sge] =
            ["rq_entries", "stride", "counter", "max_recv_sge"].map(|key| number(&vector[key]) as u32);
        let mut qp = rig.qp(
            &rig.cq(1, CqeSize::Bytes64),
            QpCapacities { max_recv_wr: entries, max_recv_sge, ..Default::default() },
            |_| {},
        );
        assert_eq!(qp.handle.geometry().receive_stride, stride);
        // SAFETY: the null device reads nothing.
        (0..counter).for_each(|_| unsafe { qp.receive.post(&[]) });
        fill(qp.receive.ring_memory(), 0xa5);
        // SAFETY: as above.
        unsafe { qp.receive.post(&segments(&vector["sges"])) };
        assert_matches(
            vector,
            "wqe",
            snapshot(qp.receive.ring_memory()).split_off((counter % entries * stride) as usize),
        );
        assert_matches(vector, "dbrec", record(qp.receive.doorbell_record(), 4));
    }
}

#[test]
fn arms_match() {
    let arms = vectors("arm_cq");
    assert_eq!(arms.len(), 3);
    for vector in &arms {
        let rig = Rig::new();
        let mut cq = rig.cq(7, CqeSize::Bytes64);
        let mut device_side = CqWriter::for_ring(&cq);
        for _ in 0..number(&vector["polled"]) {
            device_side.complete(cqe::Opcode::Request, 0, 0);
            assert!(cq.poll().is_some());
        }
        cq.arm(vector["solicited_only"] == true);
        assert_matches(vector, "dbrec", record(cq.doorbell_record(), 8));
        assert_matches(
            vector,
            "doorbell",
            snapshot(rig.uar(0)).split_off(number(&vector["uar_offset"]) as usize),
        );
    }
}

#[test]
fn the_context_request_matches() {
    let vector = &vectors("alloc_context")[0];
    let (request, room) = Rig::new().null.log().private(method::GET_CONTEXT);
    assert_matches(vector, "request", request);
    assert_eq!(room as u64, number(&vector["response_len"]));
}

#[test]
fn cq_requests_match() {
    let (rig, mut alive) = (Rig::new(), Vec::new());
    for vector in &vectors("create_cq") {
        let size = if vector["cqe_size"] == 128 { CqeSize::Bytes128 } else { CqeSize::Bytes64 };
        let cq = rig.cq(number(&vector["cqe"]) as u32, size);
        let (request, room) = rig.null.log().private(method::CQ_CREATE);
        assert_matches(vector, "request", request.clone());
        assert_eq!(
            (room as u64, u64::from(rig.null.log().cq_capacity) + 1),
            (number(&vector["response_len"]), number(&vector["entries"]))
        );
        let request = abi::CreateCq::read_from_bytes(&request).unwrap();
        assert_eq!(
            [request.buf_addr % 4096, request.db_addr % 4096],
            ["buf_page_offset", "db_page_offset"].map(|key| number(&vector[key]))
        );
        snapshot(cq.ring_memory())
            .chunks(size as usize)
            .for_each(|entry| assert_matches(vector, "initial_cqe", entry.to_vec()));
        alive.push(cq);
    }
    assert_eq!(alive.len(), 4);
}

#[test]
fn qp_requests_match_but_for_scatter_to_cqe_and_room_for_binds() {
    let connected: Vec<_> =
        vectors("create_qp").into_iter().filter(|vector| vector["qp_type"] == "rc").collect();
    assert_eq!(connected.len(), 12);
    for vector in &connected {
        let [max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data] =
            ["send_wr", "recv_wr", "send_sge", "recv_sge", "inline"]
                .map(|key| number(&vector["asked"][key]) as u32);
        let capacities =
            QpCapacities { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data };
        let rig = Rig::new();
        let cq = rig.cq(1, CqeSize::Bytes64);
        let qps: Vec<_> = (0..=number(&vector["earlier_qps"]) as u32)
            .map(|index| rig.qp(&cq, capacities, |options| options.user_index = index))
            .collect();
        let (request, room) = rig.null.log().private(method::QP_CREATE);
        let (mut request, geometry) =
            (abi::CreateQp::read_from_bytes(&request).unwrap(), qps.last().unwrap().handle.geometry());

        // libmlx5 turns scatter-to-CQE on for everyone. Here a queue that does not ask for it does not pay for it.
        assert_eq!(request.flags & abi::qp_flag::SCATTER_CQE, 0);
        request.flags |= abi::qp_flag::SCATTER_CQE;
        if vector["send_ops_flags"] == 0 {
            // Told nothing of the operations, libmlx5 budgets for a window bind in every request.
            let theirs =
                abi::CreateQp::read_from_bytes(&known_bytes(&vector["request"])).unwrap().sq_wqe_count;
            assert!((max_send_wr..=theirs).contains(&std::mem::replace(&mut request.sq_wqe_count, theirs)));
        } else {
            let ours = [
                geometry.granted.max_send_wr,
                geometry.granted.max_recv_wr,
                geometry.granted.max_recv_sge,
                geometry.granted.max_inline_data,
            ];
            assert_eq!(
                ours,
                ["send_wr", "recv_wr", "recv_sge", "inline"]
                    .map(|key| number(&vector["granted"][key]) as u32),
                "{vector}"
            );
        }
        assert_matches(vector, "request", request.as_bytes().to_vec());
        let ours =
            [room as u64, geometry.send_offset() as u64, request.buf_addr % 4096, request.db_addr % 4096];
        assert_eq!(
            ours,
            ["response_len", "sq_offset", "buf_page_offset", "db_page_offset"]
                .map(|key| number(&vector[key])),
            "{vector}"
        );
    }
}
