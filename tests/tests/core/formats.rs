//! WQEs, CQEs and descriptors as bytes and as text.

use bareverbs::mlx5::WqeCounter;
use bareverbs::mlx5::cqe::Cqe;
use bareverbs::mlx5::wqe::{Addressing, Wqe};
use bareverbs::{Descriptor, Endpoint, ErrorKind, QpOptions, RemoteBuffer, Request, Result};
use bareverbs_tests::soft::{Side, pattern};
use zerocopy::{FromBytes, IntoBytes};

#[test]
fn an_immediate_is_big_endian_on_the_wire_and_a_number_at_both_ends() -> Result<()> {
    let (mut sender, mut receiver) = Side::pair(&QpOptions::new())?;
    receiver.qp.post_receive(0, ())?;
    sender.qp.post(Request::send_with_immediate((), 0x0102_0304))?;
    let _ = sender.success()?;
    // SAFETY: nothing is posted or consumed through the raw path.
    let (wqe, cqe) = unsafe {
        (
            sender.qp.raw().unwrap().send.copy_wqe(WqeCounter::new(0)),
            *receiver.cq.raw().unwrap().peek().unwrap(),
        )
    };
    assert_eq!((&wqe[12..16], &cqe.as_bytes()[36..40]), (&[1, 2, 3, 4][..], &[1, 2, 3, 4][..]));
    assert_eq!(receiver.success()?.immediate(), Some(0x0102_0304));

    let (wqe, cqe) = (Wqe::parse(&wqe, Addressing::Connected).unwrap().to_string(), cqe.to_string());
    assert!(wqe.contains("SEND_IMM") && wqe.contains("01 02 03 04") && wqe.contains("0x1020304"), "{wqe}");
    assert!(cqe.contains("RESP_SEND_IMM") && cqe.contains("0x1020304"), "{cqe}");
    Ok(())
}

#[test]
fn any_bytes_print_or_are_refused() {
    let mut printed = 0;
    for seed in 0..20_000 {
        let mut bytes = pattern(256, seed);
        (bytes[3], bytes[7]) = (bytes[3] % 0x26, bytes[7] % 17);
        assert!(Cqe::read_from_prefix(&bytes).unwrap().0.to_string().contains("owner"));
        let addressing = if seed % 2 == 0 { Addressing::Connected } else { Addressing::PerRequest };
        printed +=
            usize::from(Wqe::parse(&bytes, addressing).is_ok_and(|wqe| wqe.to_string().contains("opcode")));
    }
    assert!(printed > 500, "only {printed} were WQEs");
}

#[test]
fn descriptors_of_version_1_still_open() -> Result<()> {
    let endpoint = Endpoint::from_text(
        "bareverbs:42565242010100200001234500abcdef00000000000000000000ffffc00002010007ff030100000092a26381",
    )?;
    assert_eq!(endpoint, Endpoint::new(0x12345, 0xabcdef, 7, "192.0.2.1".parse().unwrap()));
    assert_eq!(
        RemoteBuffer::from_text(
            "bareverbs:425652420102001800007f000000100000000000000010000000123400000000bf715889"
        )?,
        RemoteBuffer::new(0x7f00_0000_1000, 4096, 0x1234)
    );
    Ok(())
}

#[test]
fn no_cut_or_changed_descriptor_is_accepted() {
    let whole = Endpoint::new(5, 6, 7, "::1".parse().unwrap()).to_bytes();
    assert!(Endpoint::from_bytes(&whole).is_ok());
    for position in 0..whole.len() {
        let mut changed = whole.clone();
        changed[position] ^= 1;
        for bytes in [&changed[..], &whole[..position]] {
            assert_eq!(Endpoint::from_bytes(bytes).unwrap_err().kind(), ErrorKind::InvalidData);
        }
    }
    assert!(RemoteBuffer::from_bytes(&whole).unwrap_err().to_string().contains("describes an endpoint"));
}
