//! A buffer of any kind in one pointer, as queues hold it.

use std::fmt;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, transmute_copy};
use std::ops::Deref;
use std::ptr::NonNull;

use super::span::Span;
use super::{Buffer, BufferList, DeviceBuffer, ExposedBuffer, SharedBuffer, WindowHold};

pub(crate) mod sealed {
    /// # Safety
    /// The type is one owning pointer, aligned to 16 bytes, and no other type has its `KIND`.
    pub unsafe trait Holdable: Sized + Send + Sync + 'static {
        const KIND: usize;
    }

    /// One contiguous buffer.
    pub trait Spanned {
        /// Whether the device may write it.
        const WRITABLE: bool;
        const IS_DEVICE_MEMORY: bool;

        fn span(&self) -> &super::Span;
    }
}

/// A kind of memory that a queue keeps while it is posted, and that a completion gives back.
pub trait Held: sealed::Holdable {}

const KIND_BITS: usize = 0xf;

/// A buffer or a list whose kind is known only at run time.
#[repr(transparent)]
pub struct AnyBuffer(NonNull<u8>);

// SAFETY: every `Holdable` is `Send`.
unsafe impl Send for AnyBuffer {}
// SAFETY: every `Holdable` is `Sync`.
unsafe impl Sync for AnyBuffer {}

impl AnyBuffer {
    /// Forgets the kind of `buffer`.
    #[inline(always)]
    pub fn new<B: Held>(buffer: B) -> Self {
        // SAFETY: the original is never dropped or used again.
        unsafe { Self::alias(&*ManuallyDrop::new(buffer)) }
    }

    /// A second owner of `buffer`.
    ///
    /// # Safety
    /// The caller forgets `buffer`, and does not use it once another thread can reach the result.
    #[inline(always)]
    pub(crate) unsafe fn alias<B: Held>(buffer: &B) -> Self {
        // SAFETY: a `Holdable` is a pointer whose low bits are clear, to an allocation larger than `KIND`.
        Self(unsafe { transmute_copy::<B, NonNull<u8>>(buffer).add(B::KIND) })
    }

    /// Whether it is a `B`.
    #[inline(always)]
    pub fn is<B: Held>(&self) -> bool {
        self.0.addr().get() & KIND_BITS == B::KIND
    }

    /// The buffer, if it is a `B`.
    #[inline(always)]
    pub fn downcast<B: Held>(self) -> Result<B, Self> {
        // SAFETY: `self` is forgotten, so the result is the only owner.
        if self.is::<B>() { Ok(unsafe { ManuallyDrop::new(self).duplicate() }) } else { Err(self) }
    }

    /// Borrows the buffer, if it is a `B`.
    pub fn peek<B: Held>(&self) -> Option<impl Deref<Target = B>> {
        struct Borrowed<'a, B>(ManuallyDrop<B>, PhantomData<&'a B>);
        impl<B> Deref for Borrowed<'_, B> {
            type Target = B;

            fn deref(&self) -> &B {
                &self.0
            }
        }
        // SAFETY: the copy is never dropped, is only borrowed, and does not outlive `self`.
        self.is::<B>().then(|| Borrowed(ManuallyDrop::new(unsafe { self.duplicate() }), PhantomData))
    }

    /// Copies what arrived inside a CQE to the start of the buffer, and returns what did not fit.
    ///
    /// # Safety
    /// Its request has completed, and it has not been given back yet.
    pub(crate) unsafe fn fill<'a>(&self, data: &'a [u8]) -> &'a [u8] {
        if let Some(buffer) = self.peek::<Buffer>() {
            let (fits, rest) = data.split_at(data.len().min(buffer.len()));
            // SAFETY: nothing else can reach a posted buffer, and the device is done with it.
            unsafe { buffer.0.start().as_ptr().copy_from_nonoverlapping(fits.as_ptr(), fits.len()) };
            rest
        } else if let Some(buffer) = self.peek::<ExposedBuffer>() {
            let (fits, rest) = data.split_at(data.len().min(buffer.len()));
            buffer.write(0, fits).map_or(data, |()| rest)
        } else if let Some(list) = self.peek::<BufferList>() {
            // SAFETY: passed on to the caller.
            list.members().fold(data, |rest, member| unsafe { member.fill(rest) })
        } else {
            data
        }
    }

    /// # Safety
    /// It is a `B`, and only one of the two is dropped.
    #[inline(always)]
    unsafe fn duplicate<B: Held>(&self) -> B {
        // SAFETY: this undoes `alias`.
        unsafe { transmute_copy(&self.0.sub(B::KIND)) }
    }
}

macro_rules! kinds {
    ($($type:ident = $kind:literal $(writable: $writable:literal)?,)*) => {
        $(
            // SAFETY: the type is a transparent wrapper of a box or an `Arc` of something aligned to 16 bytes.
            unsafe impl sealed::Holdable for $type {
                const KIND: usize = $kind;
            }
            impl Held for $type {}
            const _: () = assert!(size_of::<$type>() == size_of::<AnyBuffer>());
            $(impl sealed::Spanned for $type {
                const WRITABLE: bool = $writable;
                const IS_DEVICE_MEMORY: bool = $kind == <DeviceBuffer as sealed::Holdable>::KIND;

                #[inline(always)]
                fn span(&self) -> &Span {
                    &self.0
                }
            })?
        )*

        impl AnyBuffer {
            /// Takes the pointer by value, so that a completion that holds it can stay in registers.
            #[inline(never)]
            fn release(buffer: ManuallyDrop<Self>) {
                $(if buffer.is::<$type>() {
                    // SAFETY: the caller is dropping the only other owner.
                    drop(unsafe { buffer.duplicate::<$type>() });
                })*
            }
        }

        impl fmt::Debug for AnyBuffer {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                $(if let Some(buffer) = self.peek::<$type>() {
                    (*buffer).fmt(f)?;
                })*
                Ok(())
            }
        }
    };
}

kinds! {
    Buffer = 0 writable: true,
    SharedBuffer = 1 writable: false,
    ExposedBuffer = 2 writable: true,
    BufferList = 3,
    DeviceBuffer = 4 writable: true,
    WindowHold = 5,
}

impl Drop for AnyBuffer {
    #[inline(always)]
    fn drop(&mut self) {
        Self::release(ManuallyDrop::new(Self(self.0)));
    }
}
