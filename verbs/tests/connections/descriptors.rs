use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use bareverbs::{
    Descriptor, Destination, Endpoint, ErrorKind, GidKind, Mtu, RemoteBuffer, RemoteEvent, Transport,
};

use crate::support::*;

const REGION: RemoteBuffer = RemoteBuffer::new(0x7f00_1234_5000, 4096, 0xabcd);

fn load(bytes: impl AsRef<[u8]>) -> bareverbs::Result<RemoteBuffer> {
    let folder = Folder::new();
    fs::write(folder.path("d"), bytes).unwrap();
    RemoteBuffer::load(folder.path("d"))
}

/// The sample was made from the page on formats, without this library. It never changes.
#[test]
fn version_1_still_opens() {
    let lines: Vec<_> = include_str!("../samples/descriptors-1.txt").lines().collect();
    let mut endpoint = Endpoint::new(0x1a4, 0xab_cdef, 7, "192.0.2.1".parse().unwrap());
    (endpoint.gid_kind, endpoint.mtu) = (Some(GidKind::RoceV2), Mtu::Bytes4096);
    (endpoint.responder_depth, endpoint.transport) = (16, Transport::Uc);
    assert_eq!(Endpoint::from_text(lines[0]).unwrap(), endpoint);
    assert_eq!(load(lines[1]).unwrap(), REGION.with_relaxed_ordering(true));
    assert_eq!(
        Destination::from_text(lines[2]).unwrap(),
        Destination::new(Transport::Ud, endpoint, 0x1111_1111)
    );
    assert_eq!(RemoteEvent::from_text(lines[3]).unwrap().to_text(), lines[3]);
}

#[test]
fn a_file_is_private_and_goes_with_its_handle() {
    let folder = Folder::new();
    let file = REGION.save(folder.path("d")).unwrap();
    assert_eq!(fs::metadata(file.path()).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!((RemoteBuffer::load(file.path()).unwrap(), folder.names()), (REGION, vec!["d".to_owned()]));
    drop(file);
    assert_eq!(folder.names(), [""; 0]);
    REGION.save(folder.path("d")).unwrap().keep();
    assert_eq!(folder.names(), ["d"]);
}

#[test]
fn nothing_is_replaced_followed_or_removed_that_is_not_ours() {
    let folder = Folder::new();
    fs::write(folder.path("precious"), "keep").unwrap();
    symlink(folder.path("target"), folder.path("link")).unwrap();
    for name in ["precious", "link"] {
        assert!(REGION.save(folder.path(name)).unwrap_err().to_string().contains("it exists"));
    }
    assert_eq!(folder.names().len(), 2, "{:?}", folder.names());

    let file = REGION.save(folder.path("d")).unwrap();
    fs::rename(folder.path("precious"), file.path()).unwrap();
    drop(file);
    assert_eq!(fs::read_to_string(folder.path("d")).unwrap(), "keep");
}

#[test]
fn the_text_survives_copy_and_paste() {
    let text = REGION.to_text();
    let (head, tail) = text.split_at(31);
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    for variant in [
        format!("\u{feff}{text}\r\n").into_bytes(),
        format!("\n\n  {head}\r\n\t{tail}\u{a0}\r").into_bytes(),
        format!("\"{text}\"").into_bytes(),
        text.to_uppercase().into_bytes(),
        utf16(&format!("\u{feff}{text}\r\n"), u16::to_le_bytes),
        utf16(&text, u16::to_be_bytes),
        REGION.to_bytes(),
    ] {
        assert_eq!(load(&variant).unwrap(), REGION, "{variant:?}");
    }
}

#[test]
fn each_bad_descriptor_is_refused_with_its_reason() {
    let (text, bytes) = (REGION.to_text(), REGION.to_bytes());
    let changed = |at: usize, to: u8| [&bytes[..at], &[to], &bytes[at + 1..]].concat();
    for (content, reason) in [
        (Vec::new(), "is empty"),
        (text[..text.len() - 2].into(), "truncated"),
        (text[..text.len() - 1].into(), "truncated"),
        (bytes[..20].into(), "truncated"),
        (format!("{text}00").into(), "behind its end"),
        (format!("{text}\n{text}").into(), "more than one"),
        (b"0000:000011:3f2a1c".into(), "does not begin with"),
        (changed(4, 2), "version 2"),
        (changed(6, 0xff), "the limit is 1024"),
        (changed(12, 0xee), "checksum"),
        (vec![b' '; 1 << 20], "oversized"),
    ] {
        let error = load(content).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidData && error.to_string().contains(reason),
            "{reason}: {error}"
        );
    }
    let error = Endpoint::from_text(&text).unwrap_err().to_string();
    assert!(error.contains("describes a remote buffer, not an endpoint"), "{error}");
    assert!(RemoteEvent::from_text(&text).unwrap_err().to_string().contains("not a sync event"));
    assert!((0..bytes.len()).all(|len| RemoteBuffer::from_bytes(&bytes[..len]).is_err()));
}

#[test]
fn a_pipe_does_not_hang_the_reader() {
    let folder = Folder::new();
    nix::unistd::mkfifo(&folder.path("d"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let error = RemoteBuffer::wait_for_file(folder.path("d"), PATIENCE).unwrap_err();
    assert!(error.to_string().contains("not a regular file"), "{error}");
}

#[test]
fn waiting_ends_with_the_file_or_with_the_reason() {
    let folder = Folder::new();
    let wait = |timeout| RemoteBuffer::wait_for_file(folder.path("d"), timeout);
    assert_eq!(wait(MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| wait(PATIENCE));
        std::thread::sleep(MOMENT);
        REGION.save(folder.path("d")).unwrap().keep();
        assert_eq!(waiter.join().unwrap().unwrap(), REGION);
    });
    fs::write(folder.path("d"), &REGION.to_text()[..30]).unwrap();
    assert!(wait(std::time::Duration::MAX).unwrap_err().to_string().contains("truncated"));
}
