//! What the safe API must keep from compiling.
//!
//! Each case is built twice, with and without its offending line, so that it cannot pass by failing for another
//! reason.

#![cfg(doctest)]

macro_rules! cases {
    ($($name:ident { $allowed:literal but not $forbidden:literal })*) => {$(
        #[doc = cases!(@program "no_run", $allowed, "")]
        #[doc = cases!(@program "compile_fail", $allowed, $forbidden)]
        mod $name {}
    )*};
    (@program $mode:literal, $allowed:literal, $forbidden:literal) => {concat!(
        "```", $mode, "\nuse bareverbs::*;\n",
        "fn case(qp: &mut QueuePair, mut buffer: Buffer, exposed: ExposedBuffer, remote: RemoteBuffer) {\n",
        $allowed, "\n", $forbidden, "\n}\n```"
    )};
}

cases! {
    a_posted_buffer_cannot_be_written { "buffer[0] = 1; let _ = qp.post(Request::send(buffer));" but not "buffer[0] = 2;" }
    a_posted_receive_cannot_be_read { "let _ = buffer[0]; let _ = qp.post_receive(0, buffer);" but not "let _first = buffer[0];" }
    a_posted_buffer_cannot_be_freed { "let _ = qp.post(Request::read(buffer, remote));" but not "drop(buffer);" }
    a_slice_does_not_outlive_the_post {
        "let slice = &mut buffer[..]; slice[0] = 1; let _ = qp.post_receive(0, buffer);" but not "slice[0] = 2;"
    }
    a_listed_buffer_cannot_be_touched { "let mut list = BufferList::new(); list.push(buffer);" but not "buffer[0] = 1;" }
    a_shared_buffer_is_no_target {
        "let shared = buffer.freeze(); let _ = qp.post(Request::write(shared.clone(), remote));"
        but not "let _ = qp.post(Request::read(shared.clone(), remote));"
    }
    a_shared_buffer_cannot_be_written { "let mut shared = buffer.freeze(); let _first = shared[0];" but not "shared[0] = 1;" }
    borrowed_bytes_are_no_target {
        "let bytes = [0u8; 8]; let _ = qp.post(Request::send(&bytes));" but not "let _ = qp.post_receive(0, &bytes);"
    }
    exposed_memory_is_no_slice { "let _ = exposed.read(0, &mut buffer);" but not "let _: &[u8] = &exposed;" }
    a_queue_pair_has_one_batch { "let mut batch = qp.batch();" but not "let _ = qp.post(Request::send(()));" }
    a_raw_segment_needs_unsafe { "let _ = unsafe { RawSegment::new(0, 0, 0) };" but not "let _ = RawSegment::new(0, 0, 0);" }
}
