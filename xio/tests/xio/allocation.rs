//! Counts this thread's allocations while calls go back and forth.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::support::*;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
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
fn the_steady_state_does_not_allocate() {
    for (len, depth, round) in [(8, 1, 2000), (8, 100, 4000), (4000, 4, 500), (100_000, 4, 100)] {
        let Pair { mut client, mut server, to_server, .. } = Pair::new();
        let (client, server, data) = (&mut client.context, &mut server.context, pattern(1, len));
        for _ in 0..depth {
            client.request(to_server, registered(client.device(), &data)).unwrap();
        }
        let mut allocations_in_a_round = || {
            let (before, mut responses) = (ALLOCATIONS.get(), 0);
            until(|| {
                let echo = |server: &mut Context, event| {
                    let (responder, message) =
                        matched!(event, Event::Request(request) => request.into_message());
                    Ok(server.respond(responder, message)?)
                };
                let again = |client: &mut Context, event| {
                    let (response, request) = matched!(event, Event::Response(response) => response.split());
                    assert!(*response.data() == data);
                    Ok(client.request(to_server, request).map(drop)?)
                };
                server.poll(echo).unwrap();
                responses += client.poll(again).unwrap();
                responses >= round
            });
            ALLOCATIONS.get() - before
        };
        assert!(allocations_in_a_round() > 0, "the counter sees the queues grow");
        // A queue grows whenever timing takes it to a new peak, so an early round may still allocate.
        assert!((0..10).any(|_| allocations_in_a_round() == 0), "{len} bytes at depth {depth}");
    }
}
