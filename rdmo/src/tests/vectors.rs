//! `vectors.jsonl` holds messages as gcc lays out DOCA's structs on x86-64.

use serde_json::Value;
use zerocopy::IntoBytes;

use super::stage::refused;
use crate::wire::control::{self, Command, Notification};
use crate::wire::frame::{Entry, Report};
use crate::wire::handshake::{self, Hello, Welcome};
use crate::wire::request::{self, Append, Operation, Record, Response, Sender};
use crate::{ErrorKind, Region, Ticket};

fn vectors() -> Vec<Value> {
    include_str!("vectors.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| u64::from_str_radix(&value.as_str().unwrap()[2..], 16).unwrap())
}

/// A field that is absent is empty.
fn blob(value: &Value) -> Vec<u8> {
    let hex = value.as_str().unwrap_or_default();
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

fn check_command(kind: &str, fields: &Value, wire: &[u8]) {
    let [address, key, memory_handle] =
        &["addr", "packed_rkey", "packed_memh"].map(|name| blob(&fields[name]));
    let word = |name| number(&fields[name]);
    let command = match kind {
        "CLIENT_INIT" => Command::ClientInit { id: word("id"), address },
        "RQ_CREATE" => Command::RqCreate { address },
        "RQ_DESTROY" => Command::RqDestroy { rq: word("rq_id") },
        "MR_REG" => Command::MrRegister { address: word("va"), len: word("len"), key, memory_handle },
        "MR_DEREG" => Command::MrDeregister { handle: word("rkey") },
        _ => panic!("{kind}"),
    };
    assert_eq!((&command.encode()[..], Command::decode(wire).unwrap()), (wire, command));
}

fn check_notification(kind: &str, fields: &Value, wire: &[u8]) {
    let (address, word) = (&blob(&fields["addr"]), |name| number(&fields[name]));
    let notification = match kind {
        "CLIENT_INIT" => Notification::ClientInit { address },
        "RQ_CREATE" => Notification::RqCreate { rq: word("rq_id") },
        "RQ_DESTROY" => Notification::RqDestroy { rq: word("rq_id") },
        "MR_REG" => Notification::MrRegister { handle: word("rkey") },
        "MR_DEREG" => Notification::MrDeregister { handle: word("rkey") },
        _ => panic!("{kind}"),
    };
    assert_eq!((&notification.encode()[..], Notification::decode(wire).unwrap()), (wire, notification));
}

fn check_request(kind: &str, fields: &Value, wire: &[u8], header_len: usize) {
    let word = |name| number(&fields[name]);
    let sender = Sender { client: word("id"), fence: word("flags") == 1 };
    let mut payload = blob(&fields["payload"]);
    let (header, operation) = match kind {
        "FLUSH" => {
            (sender.flush(word("flush_id")).as_bytes().to_vec(), Operation::Flush { id: word("flush_id") })
        }
        "APPEND" => {
            let [cursor_address, cursor_handle, data_handle] =
                ["ptr_addr", "ptr_rkey", "data_rkey"].map(word);
            let to = Append { cursor_address, cursor_handle, data_handle };
            (sender.append(&to).as_bytes().to_vec(), Operation::Append { to, data: &payload })
        }
        "SCATTER" => {
            for iov in fields["iovs"].as_array().unwrap() {
                let data = &blob(&iov["data"]);
                let record = Record { address: number(&iov["addr"]), handle: number(&iov["rkey"]), data };
                assert_eq!(Record::split(&wire[header_len + payload.len()..]).unwrap().0, record);
                payload.extend([record.header().as_bytes(), data].concat());
            }
            let count = word("count");
            (sender.scatter(count).as_bytes().to_vec(), Operation::Scatter { count, records: &payload })
        }
        _ => panic!("{kind}"),
    };
    assert_eq!((&header[..], &payload[..]), wire.split_at(header_len));
    assert_eq!(request::decode(wire).unwrap(), (sender, operation));
}

#[test]
fn every_vector_encodes_and_decodes_exactly() {
    assert_eq!(vectors().len(), 21);
    for vector in vectors() {
        let (kind, fields, wire) =
            (vector["kind"].as_str().unwrap(), &vector["fields"], &blob(&vector["hex"]));
        assert_eq!(wire.len() as u64, number(&vector["len"]));
        match vector["plane"].as_str().unwrap() {
            "command" => check_command(kind, fields, wire),
            "notification" => check_notification(kind, fields, wire),
            "request" => check_request(kind, fields, wire, number(&vector["header_len"]) as usize),
            _ => {
                let id = number(&fields["flush_id"]);
                assert_eq!((Response::new(id).as_bytes(), Response::decode(wire).unwrap()), (&wire[..], id));
            }
        }
    }
}

#[test]
fn pointer_slots_padding_and_unknown_flags_are_ignored() {
    let command = Command::MrRegister { address: 1, len: 2, key: b"k", memory_handle: b"m" };
    let mut wire = command.encode();
    wire[24..32].fill(0xee);
    wire[40..48].fill(0xee);
    assert_eq!(Command::decode(&wire).unwrap(), command);

    let (sender, record) = (Sender { client: 3, fence: false }, Record { address: 1, handle: 2, data: b"x" });
    let mut wire = [sender.scatter(1).as_bytes(), record.header().as_bytes(), record.data].concat();
    wire[12] = 0xfe;
    wire[42..48].fill(0xee);
    assert_eq!((request::decode(&wire).unwrap().0, Record::split(&wire[24..]).unwrap().0), (sender, record));
}

#[test]
fn no_damage_to_a_message_makes_a_decoder_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut samples: Vec<_> = vectors().iter().map(|vector| blob(&vector["hex"])).collect();
    samples.extend([Hello::Target.encode(), control::seal_command(1, &samples[0])]);
    let mut commands_refused = 0;
    for _ in 0..20_000 {
        let mut bytes = samples[random.usize(..samples.len())].clone();
        for _ in 0..random.usize(..4) {
            let at = random.usize(..bytes.len());
            let end = bytes.len().min(at + 8);
            bytes[at..end].fill([0, 1, 0xff, random.u8(..)][random.usize(..4)]);
        }
        bytes.truncate(random.usize(..bytes.len() * 2));
        match Command::decode(&bytes) {
            Ok(command) => assert_eq!(command.encode().len(), bytes.len()),
            Err(_) => commands_refused += 1,
        }
        let _ =
            (Notification::decode(&bytes), control::open_command(&bytes), control::open_notification(&bytes));
        let _ =
            (request::decode(&bytes), Record::split(&bytes), Response::decode(&bytes), Entry::first(&bytes));
        let _ = (Hello::decode(&bytes), Welcome::decode(&bytes), handshake::decode_rejection(&bytes));
        let _ = Report::decode(&bytes);
    }
    assert!((1..20_000).contains(&commands_refused));
}

#[test]
fn tickets_and_regions_travel_as_text() {
    let ticket = Ticket::new("[2001:db8::1]:18520".parse().unwrap(), 0xa, 3, [0x0c; 16]);
    let text = format!("rdmo1-ticket,[2001:db8::1]:18520,a,3,{}", "0c".repeat(16));
    assert_eq!(
        (ticket.to_string(), format!(" {text}\r\n").parse().ok()),
        (text.clone(), Some(ticket.clone()))
    );
    assert!(!format!("{ticket:?}").contains("0c0c"));
    refused(text[..text.len() - 1].parse::<Ticket>(), ErrorKind::InvalidInput, "a ticket has the form");
    refused(text.parse::<Region>(), ErrorKind::InvalidInput, "a region has the form");

    let region = Region::new(1, 0x7f00, 4096);
    assert_eq!(region.to_string(), "rdmo1-region,1,7f00,1000");
    assert_eq!(region.to_string().parse::<Region>().unwrap(), region);
}
