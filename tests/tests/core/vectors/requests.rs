//! The requests that create objects.

use std::os::fd::{AsFd, AsRawFd};

use bareverbs::mlx5::{DcTarget, abi};
use bareverbs::uverbs::abi::ioctl::{invoke_write, method, reg_dmabuf_mr};
use bareverbs::uverbs::abi::verbs::{ExCreateQp, RegMr, qp_create_flag};
use bareverbs::{Access, MemoryOptions};
use zerocopy::{FromBytes, IntoBytes};

use super::*;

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

/// libmlx5 scatters to CQEs wherever it can and, told nothing of the operations, budgets for window binds.
#[test]
fn qp_requests_match() {
    for vector in &vectors("create_qp") {
        let sizes = |which: &str| {
            ["send_wr", "recv_wr", "send_sge", "recv_sge", "inline"]
                .map(|key| number(&vector[which][key]) as u32)
        };
        let [max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data] = sizes("asked");
        let capacities =
            QpCapacities { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data };
        let (rig, transport) = (Rig::new(), transport(vector));
        let cq = rig.cq(1, CqeSize::Bytes64);
        let create = |index| {
            rig.qp(&cq, capacities, |options| {
                (options.user_index, options.transport) = (index, transport);
                options.scatter_receives = transport != Transport::Dc;
                options.windows = transport == Transport::Rc && vector["send_ops_flags"] == 0;
            })
        };
        let qps: Vec<_> = (0..=number(&vector["earlier_qps"]) as u32).map(create).collect();
        let (qp, (request, room)) = (qps.last().unwrap(), rig.null.log().private(method::QP_CREATE));
        assert_matches(vector, "request", request.clone());

        // libmlx5 echoes the number of send segments, where this provider states how many fit.
        let (geometry, [send_wr, recv_wr, send_sge, recv_sge, inline]) =
            (qp.handle.geometry(), sizes("granted"));
        let QpCapacities { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } =
            geometry.granted;
        assert_eq!(
            [max_send_wr, max_recv_wr, max_recv_sge, max_inline_data],
            [send_wr, recv_wr, recv_sge, inline],
            "{vector}"
        );
        assert!(max_send_sge >= send_sge, "{vector}");

        let request = abi::CreateQp::read_from_bytes(&request).unwrap();
        let register = qp.send.doorbell_register().addr().get() as u64;
        assert_eq!(
            [
                room as u64,
                geometry.send_offset() as u64,
                register % 4096,
                request.buf_addr % 4096,
                request.db_addr % 4096
            ],
            ["response_len", "sq_offset", "bf_offset", "buf_page_offset", "db_page_offset"]
                .map(|key| number(&vector[key])),
            "{vector}"
        );
    }
}

#[test]
fn the_srq_request_matches() {
    let (rig, vector) = (Rig::new(), &vectors("create_srq")[0]);
    let _earlier = [(); 4].map(|()| rig.cq(1, CqeSize::Bytes64));
    let (srq, (request, room)) = (rig.srq(vector), rig.null.log().private(method::SRQ_CREATE));
    assert_matches(vector, "request", request.clone());
    let (request, entries) = (abi::CreateSrq::read_from_bytes(&request).unwrap(), srq.entries() as u64);
    let (stride, head) = (srq.ring_memory().len() as u64 / entries, u64::from(srq.next_index().unwrap()));
    assert_eq!(
        [room as u64, stride, head, entries - 1, request.buf_addr % 4096, request.db_addr % 4096],
        ["response_len", "stride", "head", "tail", "buf_page_offset", "db_page_offset"]
            .map(|key| number(&vector[key]))
    );
}

#[test]
fn the_dc_target_request_matches() {
    let (rig, vector) = (Rig::new(), &vectors("create_dct")[0]);
    let (cq, srq, key) = (rig.cq(1, CqeSize::Bytes64), rig.srq(vector), number(&vector["dc_key"]));
    DcTarget::new(&rig.context, &rig.domain, cq.handle(), srq.handle(), key, &QpOptions::default()).unwrap();
    let (request, room) = rig.null.log().private(method::QP_CREATE);
    assert_matches(vector, "request", request);
    assert_eq!(room as u64, number(&vector["response_len"]));
}

/// libibverbs refuses the managed flags, so its write command is compared with another flag in their place.
#[test]
fn the_managed_queue_pair_request_matches_but_for_its_flags() {
    let (rig, vector) = (Rig::new(), &vectors("create_qp_by_write")[0]);
    assert_eq!(vector["takes_managed"], false);
    let capacities = QpCapacities {
        max_send_wr: 16,
        max_recv_wr: 8,
        max_send_sge: 2,
        max_recv_sge: 1,
        max_inline_data: 60,
    };
    let managed = qp_create_flag::CROSS_CHANNEL | qp_create_flag::MANAGED_SEND | qp_create_flag::MANAGED_RECV;
    let _qp = rig.qp(&rig.cq(1, CqeSize::Bytes64), capacities, |options| {
        (options.signal_all, options.create_flags) = (true, managed)
    });
    let mut request = ExCreateQp::read_from_bytes(&rig.null.log().inputs[&invoke_write::CORE_IN]).unwrap();
    assert_eq!(std::mem::replace(&mut request.create_flags, number(&vector["create_flags"]) as u32), 0x1c);
    assert_matches(vector, "request", request.as_bytes().to_vec());
}

#[test]
fn memory_requests_match() {
    let (null, device) = NullDevice::open();
    let input = |id| null.log().inputs[&id].clone();
    for vector in &vectors("reg_mr") {
        let options = MemoryOptions::new()
            .on_demand(vector["name"] == "on_demand")
            .relaxed_ordering(vector["name"] == "relaxed_ordering");
        let memory = device.expose_with(number(&vector["length"]) as usize, Access::WRITE, &options).unwrap();
        let request = RegMr::read_from_bytes(&input(invoke_write::CORE_IN)).unwrap();
        assert_eq!([request.start, request.hca_va], [memory.address(); 2]);
        let moved = RegMr { start: number(&vector["addr"]), hca_va: number(&vector["addr"]), ..request };
        assert_matches(vector, "request", moved.as_bytes().to_vec());
    }

    let _window = device.window().unwrap();
    assert_matches(&vectors("alloc_mw")[0], "request", input(invoke_write::CORE_IN));

    let (vector, file) = (&vectors("reg_dmabuf_mr")[0], std::fs::File::open("/dev/null").unwrap());
    let _memory =
        device.register_dma_buf(file.as_fd(), 0x10064, 70_000, 0x7f0a_0b0d_0064, Access::WRITE, ()).unwrap();
    use reg_dmabuf_mr::{ACCESS_FLAGS, FD, IOVA, LENGTH, OFFSET};
    for (key, id) in [("offset", OFFSET), ("length", LENGTH), ("iova", IOVA), ("access", ACCESS_FLAGS)] {
        assert_eq!(input(id), known_bytes(&vector[key]), "{key}");
    }
    // It is a number of four bytes, and names the buffer's own duplicate.
    let fd = i32::read_from_bytes(&input(FD)).unwrap();
    assert_eq!(bytes(&vector["fd"]).len(), size_of_val(&fd));
    assert_ne!(fd, file.as_raw_fd());
    assert_eq!(std::fs::read_link(format!("/proc/self/fd/{fd}")).unwrap().to_str(), Some("/dev/null"));
}
