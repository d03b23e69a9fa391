//! Stores to the device's registers. They are volatile, so they are never merged, reordered or turned into
//! `memcpy`, and a register is never read.

use std::ptr::NonNull;

/// One 64-byte block of a send queue, as words whose bytes are in memory order.
pub(crate) type Block = [u64; 8];

/// Stores eight bytes in one access.
///
/// # Safety
/// `register` is mapped and aligned to 8 bytes.
#[inline(always)]
pub(crate) unsafe fn write_word(register: NonNull<u8>, word: u64) {
    // SAFETY: passed on to the caller.
    unsafe { register.cast().write_volatile(word) }
}

/// Stores a block in ascending order, so that it fills one write-combining buffer.
///
/// # Safety
/// `register` is mapped for 64 bytes and aligned to as many.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(crate) unsafe fn write_block(register: NonNull<u8>, block: Block) {
    for (index, word) in block.into_iter().enumerate() {
        // SAFETY: the word lies inside the caller's 64 bytes.
        unsafe { write_word(register.add(index * size_of::<u64>()), word) }
    }
}

/// Stores a block with one instruction. Arm cores combine separate stores unreliably.
///
/// # Safety
/// `register` is mapped for 64 bytes and aligned to as many.
#[cfg(target_arch = "aarch64")]
#[inline(always)]
pub(crate) unsafe fn write_block(register: NonNull<u8>, block: Block) {
    // SAFETY: both types are 64 bytes of plain integers.
    let [a, b, c, d]: [std::arch::aarch64::uint64x2_t; 4] = unsafe { std::mem::transmute(block) };
    // SAFETY: the instruction writes the caller's 64 bytes and nothing else.
    unsafe {
        std::arch::asm!(
            "st1 {{v0.2d-v3.2d}}, [{register}]",
            register = in(reg) register.as_ptr(),
            in("v0") a, in("v1") b, in("v2") c, in("v3") d,
            options(nostack, preserves_flags),
        );
    }
}
