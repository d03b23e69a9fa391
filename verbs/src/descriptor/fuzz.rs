//! Descriptors of every kind, from a file or a stream.

use std::fmt::Debug;

use bareverbs_fuzz::{Target, assert_printable};

use super::{CHECKSUM_BYTES, Descriptor, file};
use crate::{Destination, Endpoint, ErrorKind, Gid, RemoteBuffer, RemoteEvent, Result, Transport};

/// What is accepted survives both forms, and what is not is refused in printable words.
fn judge<D: Descriptor + PartialEq + Debug>(outcome: Result<D>) -> bool {
    match &outcome {
        Ok(descriptor) => {
            assert_eq!(D::from_bytes(&descriptor.to_bytes()).as_ref().ok(), Some(descriptor));
            assert_eq!(D::from_text(&descriptor.to_text()).as_ref().ok(), Some(descriptor));
        }
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidData);
            assert_printable(&error.to_string());
        }
    }
    outcome.is_ok()
}

fn read_as<D: Descriptor + PartialEq + Debug>(bytes: &[u8]) -> bool {
    // No fuzzer guesses a checksum, and a peer can compute one.
    let content = &bytes[..bytes.len().saturating_sub(CHECKSUM_BYTES)];
    let resealed = [content, &crc32fast::hash(content).to_be_bytes()].concat();
    judge(file::parse::<D>(bytes)) | judge(D::read_from(&resealed[..]))
}

fn forms(descriptor: &impl Descriptor) -> [Vec<u8>; 4] {
    let text = descriptor.to_text();
    let utf16 = format!("\u{feff}{text}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    [descriptor.to_bytes(), format!("“{}”\n", text.to_uppercase()).into(), text.into(), utf16]
}

#[test]
fn descriptors() {
    use super::sealed::Described;
    let (endpoint, word) = (Endpoint::new(0x1a4, 77, 3, Gid::new([9; 16])), RemoteBuffer::new(0x1000, 8, 5));
    let seeds = [
        forms(&endpoint),
        forms(&word),
        forms(&Destination::new(Transport::Ud, endpoint, 0x1111)),
        forms(&RemoteEvent::from_body(word.to_body()).unwrap()),
    ];
    Target::new(seeds.concat()).run(|bytes| {
        read_as::<Endpoint>(bytes)
            | read_as::<RemoteBuffer>(bytes)
            | read_as::<Destination>(bytes)
            | read_as::<RemoteEvent>(bytes)
    });
}
