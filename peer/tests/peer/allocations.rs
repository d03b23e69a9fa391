//! The data path does not allocate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use bareverbs_peer::*;

use crate::rig::*;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: it only counts, and passes everything on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn post_commit_peek_abort_and_poll_do_not_allocate() {
    let (mut rig, mut counter) = (Rig::new(), 0);
    for round in 0..100 {
        let (mut for_commit, mut for_peek, len) = (storage(), storage(), round * 4);
        let before = ALLOCATIONS.get();
        rig.post(7, len);
        let commit = rig.qp.commit(&mut for_commit).unwrap();
        // More than there are slots, so that they have to be swept.
        (0..20).for_each(|_| rig.cq.peek(Position::Relative(4), &mut for_peek).unwrap().abort());
        let peek = rig.cq.peek(Position::NEXT, &mut for_peek).unwrap();
        assert_eq!(ALLOCATIONS.get(), before);

        let mut list = List::new(&rig.peer);
        list.send(commit);
        list.wait(peek);
        assert!(ALLOCATIONS.get() > before, "a list does allocate, and that is counted");
        rig.complete(SENT, counter);
        counter += blocks(len);
        run(list);
        let before = ALLOCATIONS.get();
        assert_eq!((rig.cq.poll().unwrap().id(), ALLOCATIONS.get()), (7, before));
    }
}
