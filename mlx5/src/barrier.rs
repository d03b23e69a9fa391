//! Ordering between the CPU and the device.
//!
//! Rust's fences order threads. They emit nothing for write-combining memory on x86-64, and reach only the
//! inner-shareable domain on aarch64, where a device is outside it. The names are those of rdma-core's
//! `udma_barrier.h`.

use std::arch::asm;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("device barriers are written for x86-64 and aarch64 only");

macro_rules! barriers {
    ($($(#[$doc:meta])* $name:ident { x86_64: $x86_64:literal, aarch64: $aarch64:literal })*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name() {
            // SAFETY: a barrier changes no register and no memory. Without `nomem`, even an empty template
            // keeps the compiler from moving memory accesses across it.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86_64, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($aarch64, options(nostack, preserves_flags));
            }
        }
    )*};
}

barriers! {
    /// The device sees earlier stores to memory before later ones: a WQE before its doorbell record.
    to_device { x86_64: "", aarch64: "dmb oshst" }

    /// Earlier loads finish before later loads and stores: a CQE's owner bit before its other fields and the
    /// payload, and those fields before the consumer index that lets the device overwrite them.
    ///
    /// x86-64 keeps loads from ordinary memory in order, so it needs no `lfence`. UCX relies on the same.
    from_device { x86_64: "", aarch64: "dmb oshld" }

    /// Earlier stores to memory are visible before a store to a write-combining register.
    wc_start { x86_64: "sfence", aarch64: "dsb st" }

    /// Stores to a write-combining register leave the CPU now, and before any later one.
    flush_writes { x86_64: "sfence", aarch64: "dsb st" }
}
