//! Hints that start a cache line's way from another core before it is needed.

use std::arch::asm;

macro_rules! hints {
    ($($name:ident { x86_64: $x86_64:literal, aarch64: $aarch64:literal })*) => {$(
        #[inline(always)]
        pub(super) fn $name<T>(place: *const T) {
            // SAFETY: a hint changes nothing, and cannot fault.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86_64, in(reg) place, options(nostack, preserves_flags, readonly));
                #[cfg(target_arch = "aarch64")]
                asm!($aarch64, in(reg) place, options(nostack, preserves_flags, readonly));
            }
        }
    )*};
}

hints! {
    for_reading { x86_64: "prefetcht0 [{}]", aarch64: "prfm pldl1keep, [{}]" }
    for_writing { x86_64: "prefetchw [{}]", aarch64: "prfm pstl1keep, [{}]" }
}
