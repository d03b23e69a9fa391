//! The engine's lock. Every doorbell and every empty poll takes it, so leaving it is a plain store.
//!
//! A standard mutex leaves with a second locked instruction, to be sure of seeing a waiter. Here the holder may miss
//! one that has only just come. That one spins for longer than a store takes to show, and never sleeps for long.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

const SPINS: u32 = 100;
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

pub(super) struct Lock<T> {
    is_held: AtomicBool,
    /// Threads that need the lock, and to which those that merely try give way.
    waiters: AtomicU32,
    /// A waiter holds this from its last try until it sleeps.
    bedside: Mutex<()>,
    released: Condvar,
    value: UnsafeCell<T>,
}

// SAFETY: `is_held` hands the value from one thread to the next, with release and acquire.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub(super) fn new(value: T) -> Self {
        let (is_held, waiters, bedside, released) = Default::default();
        Self { is_held, waiters, bedside, released, value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Guard<'_, T> {
        if !self.acquire() {
            self.wait();
        }
        Guard(self, PhantomData)
    }

    /// Fails if another thread has the lock, or waits for it.
    #[inline(always)]
    pub(super) fn try_lock(&self) -> Option<Guard<'_, T>> {
        (self.waiters.load(Ordering::Relaxed) == 0 && self.acquire()).then(|| Guard(self, PhantomData))
    }

    #[inline(always)]
    fn acquire(&self) -> bool {
        !self.is_held.swap(true, Ordering::Acquire)
    }

    #[cold]
    fn wait(&self) {
        self.waiters.fetch_add(1, Ordering::SeqCst);
        let spin = |_| {
            std::hint::spin_loop();
            !self.is_held.load(Ordering::Relaxed) && self.acquire()
        };
        if !(0..SPINS).any(spin) {
            let mut bedside = crate::lock(&self.bedside);
            while !self.acquire() {
                let woken = self.released.wait_timeout(bedside, LONGEST_SLEEP);
                bedside = woken.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
        self.waiters.fetch_sub(1, Ordering::Relaxed);
    }

    #[cold]
    fn wake_waiter(&self) {
        drop(crate::lock(&self.bedside));
        self.released.notify_one();
    }
}

pub(super) struct Guard<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the lock's only guard.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.is_held.store(false, Ordering::Release);
        if self.0.waiters.load(Ordering::Relaxed) != 0 {
            self.0.wake_waiter();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn one_thread_has_it_at_a_time() {
        let lock = Lock::new(0u32);
        let add = |mut count: Guard<'_, u32>| {
            let before = *count;
            if before.is_multiple_of(64) {
                thread::yield_now();
            }
            *count = std::hint::black_box(before) + 1;
        };
        let tries = thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (0..20_000).for_each(|_| add(lock.lock())));
            }
            (0..20_000).filter_map(|_| lock.try_lock()).map(add).count()
        });
        assert_eq!(*lock.lock() as usize, 60_000 + tries);
    }

    #[test]
    fn a_waiter_goes_before_those_who_try_and_needs_no_wake_up() {
        let lock = Lock::new("holder");
        std::mem::forget(lock.lock());
        thread::scope(|scope| {
            scope.spawn(|| *lock.lock() = "waiter");
            while lock.waiters.load(Ordering::Relaxed) == 0 {
                thread::yield_now();
            }
            thread::sleep(LONGEST_SLEEP / 2);
            // As a holder leaves who has not seen the waiter.
            lock.is_held.store(false, Ordering::Release);
            assert!(lock.try_lock().is_none_or(|last| *last == "waiter"));
        });
        assert_eq!(lock.try_lock().as_deref(), Some(&"waiter"));
    }
}
