//! Atomics: the old value comes back, in the host's byte order, and only the one word changes.

use anyhow::{Context, Result};
use bareverbs::{Access, Completion, Device, ExposedBuffer, Operation, Request};

use crate::selftest::support::*;

pub const CASES: &[Case] = cases![fetch_add, compare_swap, atomics_from_two_connections];

/// No two of its bytes are alike, so a swap shows.
const START: u64 = 0x0102_0304_0506_07f8;
const NEIGHBOUR: u64 = 0xa5a5_a5a5_a5a5_a5a5;

pub fn require_atomics(device: &Device) -> Outcome {
    require(device.limits().atomics, "the device has no atomics")
}

fn between_neighbours(word: u64) -> Vec<u8> {
    [NEIGHBOUR, word, NEIGHBOUR].map(u64::to_ne_bytes).concat()
}

fn exposed_word(device: &Device, word: u64) -> Result<ExposedBuffer> {
    let memory = device.expose(24, Access::ATOMIC)?;
    memory.write(0, &between_neighbours(word))?;
    Ok(memory)
}

fn old_value(completion: Completion) -> Result<u64> {
    Ok(u64::from_ne_bytes(returned(completion)?[..].try_into()?))
}

fn fetch_add(device: &Device) -> Outcome {
    require_atomics(device)?;
    let ((mut a, mut b), memory) = (Side::pair(device)?, exposed_word(device, START)?);
    let mut word = START;
    // These carry across a byte, across the halves, and out of the word.
    for addend in [0, 1, 0x10, 0xffff_ffff, 1 << 63, u64::MAX, 1 << 63] {
        a.qp.post(Request::fetch_add(device.alloc(8)?, memory.remote().slice(8, 8)?, addend).id(addend))?;
        equal("the old value", old_value(a.cq.success(addend, Operation::FetchAdd)?)?, word)?;
        word = word.wrapping_add(addend);
        settle(&mut a, &mut b)?;
        same_bytes("the word and its neighbours", &contents(&memory)?, &between_neighbours(word))
            .with_context(|| format!("adding {addend:#x}"))?;
    }
    Ok(())
}

fn compare_swap(device: &Device) -> Outcome {
    require_atomics(device)?;
    let ((mut a, mut b), memory) = (Side::pair(device)?, exposed_word(device, START)?);
    let mut word = START;
    let misses = [START.swap_bytes(), START ^ 1, START ^ 1 << 63].map(|expected| (expected, 1));
    let hits = [(START, 0x1122_3344_5566_7788), (0x1122_3344_5566_7788, 0), (0, u64::MAX)];
    for (expected, new) in misses.into_iter().chain(hits) {
        a.qp.post(
            Request::compare_swap(device.alloc(8)?, memory.remote().slice(8, 8)?, expected, new).id(1),
        )?;
        equal("the old value", old_value(a.cq.success(1, Operation::CompareSwap)?)?, word)?;
        word = if word == expected { new } else { word };
        settle(&mut a, &mut b)?;
        same_bytes("the word and its neighbours", &contents(&memory)?, &between_neighbours(word))
            .with_context(|| format!("expecting {expected:#x}"))?;
    }
    Ok(())
}

/// Each addition sees another old value, and each connection sees them rise.
fn atomics_from_two_connections(device: &Device) -> Outcome {
    const EACH: u64 = 100;
    require_atomics(device)?;
    let (memory, pool) = (exposed_word(device, 0)?, device.pool(2 * EACH as usize, 8)?);
    let mut connections = [Side::pair(device)?, Side::pair(device)?];
    for id in 0..EACH {
        for (a, _) in &mut connections {
            let old = pool.take().context("the pool is empty")?;
            a.qp.post(Request::fetch_add(old, memory.remote().slice(8, 8)?, 1).id(id))?;
        }
    }
    let mut seen = Vec::new();
    for (a, _) in &mut connections {
        let olds = (0..EACH).map(|id| old_value(a.cq.success(id, Operation::FetchAdd)?));
        let olds = olds.collect::<Result<Vec<_>>>()?;
        anyhow::ensure!(olds.is_sorted(), "one connection's old values are out of order: {olds:?}");
        seen.extend(olds);
    }
    seen.sort_unstable();
    equal("the old values", seen, (0..2 * EACH).collect())
}
