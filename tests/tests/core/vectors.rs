//! The provider writes what libmlx5 writes. In the vectors, `..` is a byte that libmlx5 leaves alone.

mod requests;
mod sends;

use std::ptr::NonNull;
use std::sync::Arc;

use bareverbs::mlx5::wqe::DataSegment;
use bareverbs::mlx5::{
    self, CompletionQueue, Context, CqOptions, CqeSize, QpOptions, QueuePair, SharedReceiveQueue, Transport,
    cqe,
};
use bareverbs::uverbs::abi::verbs::QpCapacities;
use bareverbs::uverbs::{Object, SrqRequest};
use bareverbs_tests::null::{CqWriter, NullDevice};
use serde_json::Value;

/// `tests/libmlx5/run` writes both files.
fn all_vectors() -> impl Iterator<Item = Value> {
    let files = [include_str!("../../vectors/mlx5.jsonl"), include_str!("../../vectors/mlx5-features.jsonl")];
    files.into_iter().flat_map(str::lines).map(|line| serde_json::from_str(line).unwrap())
}

fn vectors(kind: &str) -> Vec<Value> {
    all_vectors().filter(|vector| vector["kind"] == kind).collect()
}

fn transport(vector: &Value) -> Transport {
    match vector["qp_type"].as_str().unwrap() {
        "rc" => Transport::Rc,
        "uc" => Transport::Uc,
        "ud" => Transport::Ud,
        "dci" => Transport::Dc,
        other => panic!("unknown transport {other}"),
    }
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

    fn srq(&self, vector: &Value) -> SharedReceiveQueue {
        let [depth, segments] = ["max_wr", "max_sge"].map(|key| number(&vector[key]) as u32);
        SharedReceiveQueue::new(&self.context, &self.domain, &SrqRequest { depth, segments, user_handle: 0 })
            .unwrap()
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
fn shared_receives_match() {
    let vector = &vectors("srq_recv")[0];
    let mut srq = Rig::new().srq(vector);
    // SAFETY: the null device reads nothing.
    (0..number(&vector["times_posted"])).for_each(|_| unsafe { srq.post(&segments(&vector["sges"])) });
    assert_eq!(srq.ring_memory().len(), bytes(&vector["ring"]).len());
    assert_matches(vector, "ring", snapshot(srq.ring_memory()));
    assert_matches(vector, "dbrec", record(srq.doorbell_record(), 4));
}

/// Fails when a line is added that the tests here do not reach.
#[test]
fn every_line_is_tested() {
    let mut counts = std::collections::BTreeMap::new();
    all_vectors()
        .for_each(|vector| *counts.entry(vector["kind"].as_str().unwrap().to_owned()).or_insert(0) += 1);
    let counts: Vec<_> = counts.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
    assert_eq!(
        counts.join(", "),
        "1 alloc_context, 1 alloc_mw, 3 arm_cq, 4 create_cq, 1 create_dct, 19 create_qp, 1 create_qp_by_write, \
         1 create_srq, 9 recv, 1 reg_dmabuf_mr, 3 reg_mr, 203 send, 1 srq_recv"
    );
}
