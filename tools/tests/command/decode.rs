//! `decode`

use crate::support::{feed, run};

const WRITE: &str = "00000708 00012303 00000008 00000000 00007f00 00001000 000002ff 00000000 \
                     80000005 68656c6c 6f000000 00000000";
const ZEROS: &str = "00000000 00000000 00000000 00000000\n";

#[test]
fn a_wqe_prints_each_field_beside_its_bytes() {
    let from_arguments = run(&format!("decode wqe {WRITE}")).says(&[
        "RDMA_WRITE of 5 bytes inline at 0x7f0000001000, WQE 7 of queue pair 0x123, signalled",
        "    24  00 00 02 ff              rkey             0x2ff",
        "\"hello\"",
    ]);
    let as_windows_saves_it: Vec<u8> =
        format!("\u{feff}{}\r\n", WRITE.to_uppercase()).encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(feed("decode wqe", as_windows_saves_it).stdout, from_arguments.stdout);

    let two = feed("decode wqe --json", format!("{WRITE}\n{ZEROS}{WRITE}")).json();
    assert_eq!((two.len(), &two[1]["fields"][0]["value"]), (2, &"7".into()));
    run("decode wqe --receive 00000040 00000abc 00000000 00002000 00000000 00000100 00000000 00000000")
        .says(&["receive of up to 64 bytes", "0xabc", "end of list"]);
}

#[test]
fn the_error_dumps_of_libmlx5_and_the_kernel_are_read_from_their_logs() {
    let library = format!(
        "mlx5: node7: got completion with error:\n{ZEROS}{ZEROS}{ZEROS}00000000 00008813 100001a4 0021c1d2\nstatus: 10\n"
    );
    let row = |offset: u8, bytes: &str| format!("[ 81.2{offset:05}] cqe_dump: {offset:08x}: {bytes}\n");
    let kernel = "[ 81.199999] infiniband mlx5_0: dump_cqe:273:(pid 4242): dump error cqe\n".to_owned()
        + &[0, 0x10, 0x20].map(|offset| row(offset, &"00 ".repeat(16))).concat()
        + &row(0x30, "00 00 00 00 00 00 88 13 10 00 01 a4 00 21 c1 d2");
    for log in [library, kernel] {
        feed("decode cqe", log).says(&[
            "REQ_ERR: RDMA_READ in WQE 33 of queue pair 0x1a4 failed: remote access error",
            "vendor code      0x88",
            "check the remote key",
        ]);
    }
}

#[test]
fn a_compressed_run_is_expanded() {
    let title =
        format!("{ZEROS}{ZEROS}00000000 00000000 00000000 0000000a 00000000 00000000 00000042 fffe002c\n");
    let minis = |first: u32| {
        (first..first + 8).map(|len| format!("00000000 {:08x}\n", 100 + len)).collect::<String>()
    };
    let entries =
        feed("decode cqe --json", title.clone() + &minis(0) + &ZEROS.repeat(4 * 6) + &minis(8)).json();
    assert_eq!(entries.len(), 11);
    assert_eq!(entries[0]["summary"], "title of 10 compressed completions of queue pair 0x42");
    assert_eq!(entries[1]["summary"], "completion 1 of 10: WQE 65534, 100 bytes");
    assert_eq!(entries[10]["summary"], "completion 10 of 10: WQE 7, 109 bytes");
    feed("decode cqe", title + &minis(0)).says(&["8 of them are given"]);
}

#[test]
fn data_in_a_large_cqe_is_shown() {
    let entry = format!(
        "{}\n{ZEROS}{ZEROS}00000000 00000000 00000000 00000028 00000000 00000000 00000042 00000028",
        "61".repeat(64)
    );
    feed("decode cqe", entry).says(&["got 40 bytes", &format!("\"{}\"", "a".repeat(40))]);
}

#[test]
fn short_or_impossible_input_is_explained() {
    for (kind, input, reason) in [
        ("wqe", "", "no hexadecimal bytes"),
        ("wqe", &WRITE[..35], "the WQE needs 48 bytes, but only 16 are given"),
        ("wqe", "000000ee 00000001 00000000 00000000", "opcode 0xee is unknown"),
        ("wqe", "00000008 00000001 00000000 00000000", "no room for its remote address"),
        ("wqe", "0a000000 01000000 00000000 00000000", "little-endian"),
        ("wqe", "0000 07O8", "holds 'O'"),
        ("cqe", ZEROS, "a CQE has 64 bytes, but 16 are given"),
        ("cqe", &"99".repeat(64), "no CQE has opcode 9"),
        ("cqe", "\0\x01\x02", "it is binary"),
    ] {
        feed(&format!("decode {kind}"), input).fails(1, reason);
    }
}
