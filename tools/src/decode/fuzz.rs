//! Pasted text, from its encoding to the printed fields.

use bareverbs_fuzz::{Input, Script, Target, assert_printable, assert_printable_lines};

use super::{Arguments, MAX_INPUT_BYTES, Transport, entry, print};
use crate::text;

// The first byte of an input: what is decoded, and how.
const CONNECTED: u8 = 0;
const ADDRESSED: u8 = 1;
const RECEIVE: u8 = 2;
const CQE: u8 = 3;
const LARGE_CQE: u8 = 4;
const JSON: u8 = 8;
/// The rest is the entry itself, and not text about it, so that mutations reach the fields.
const RAW: u8 = 16;

const WRITE: &str = "00000708 00012303 00000008 00000000 00007f00 00001000 000002ff 00000000 \
                     80000005 68656c6c 6f000000 00000000";
const ROW: &str = "00 00 07 0a 00 01 23 02 00 00 00 08 00 00 00 00";

fn seeds() -> Vec<Script> {
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_be_bytes()).collect::<Vec<_>>();
    let cqe = |last: [u32; 5]| words(&[&[0; 11][..], &last].concat());
    let data = [16, 0xabc, 0, 0x2000];
    let send = |opcode: u32, rest: &[u32]| {
        words(&[&[opcode, 0x12300 | (1 + rest.len() as u32 / 4), 8, 0], rest].concat())
    };
    let raw = [
        (CONNECTED, send(0x0a, &data)),
        (CONNECTED | JSON, send(0x12, &[0, 0x1000, 0x2ff, 0, 0, 1, 0, 0, 8, 0xabc, 0, 0x2000])),
        (CONNECTED, send(0x25, &[&[0x8000_0000][..], &[0; 27]].concat())),
        (ADDRESSED, send(0x0a, &[&[0, 0, 0x8000_0042][..], &[0; 9], &data].concat())),
        (RECEIVE, words(&[data, [0, 0x100, 0, 0]].concat())),
        (CQE, cqe([0, 0, 0x8813, 0x1000_01a4, 0x0021_c1d2])),
        (CQE | JSON, [cqe([3, 0, 0, 0x42, 0xfffe_002c]), words(&[100; 16]), vec![0; 64]].concat()),
        (LARGE_CQE, [vec![b'a'; 64], cqe([40, 0, 0, 0x42, 0x28])].concat()),
    ];
    let texts = [
        (CONNECTED, WRITE.to_owned()),
        (RECEIVE, format!("uint8_t wqe[] = {{ 0x{} }}; // a\r\n", ROW.replace(' ', ", 0x"))),
        (RECEIVE, format!("[ 12.3] dump: 00000000: {ROW}\n> 00000010: {ROW} | ....\nstatus: 10")),
        (RECEIVE, format!("00000000  {ROW}  |......#.........|\n*\n00000030")),
        (RECEIVE, "00000000: 0000 070a 0001 2302 0000 0008 3a20 beef  ......#.....: ..".to_owned()),
        (RECEIVE, format!("0x7ffd10 <ring>:\t0x{}", ROW.replace(' ', "\t0x"))),
        (RECEIVE, ROW.replace(' ', ":")),
    ];
    let utf16: Vec<u8> = format!("\u{feff}{WRITE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let raw = raw.into_iter().map(|(mode, bytes)| (mode | RAW, bytes));
    let all = raw.chain(texts.map(|(mode, text)| (mode, text.into_bytes()))).chain([(CONNECTED, utf16)]);
    all.map(|(mode, bytes)| Script::new().byte(mode).bytes(bytes)).collect()
}

#[test]
fn decode() {
    Target::new(seeds()).rounds(1500).run(|bytes| {
        let mut input = Input::new(bytes);
        let (mode, rest) = (input.byte(), input.rest());
        let wqe = |transport, receive| Arguments::Wqe { hex: Vec::new(), transport, receive };
        let arguments = match mode % JSON {
            CONNECTED => wqe(Transport::Rc, false),
            ADDRESSED => wqe(Transport::Ud, false),
            RECEIVE => wqe(Transport::Rc, true),
            other => Arguments::Cqe { hex: Vec::new(), cqe_size: (other == LARGE_CQE).then_some(128) },
        };
        let text = if mode & RAW == 0 { text::read(rest, MAX_INPUT_BYTES) } else { Ok(entry::hex(rest, "")) };
        let mut out = Vec::new();
        let outcome = text.and_then(|text| print(&mut out, &arguments, &text, mode & JSON != 0));
        assert_printable_lines(&out);
        assert_eq!(outcome.is_ok(), !out.is_empty());
        outcome.inspect_err(|error| assert_printable(&format!("{error:#}"))).is_ok()
    });
}
