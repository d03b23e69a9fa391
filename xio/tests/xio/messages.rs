use bareverbs::Access;

use crate::support::*;

#[test]
fn a_header_and_a_list_arrive_as_one_and_the_request_comes_back() {
    let mut pair = Pair::with(few().timestamps(true), patient().initial_serial(41), patient());
    let buffer = registered(pair.client.context.device(), b"two ");
    let message = Message::from("one ").with_header("head").with_entry(buffer, 2).with_data(Vec::new());
    assert_eq!(pair.request(message.with_copy("three").with_tag(7)), 41);

    let request = pair.next_request();
    assert_eq!(
        (request.serial(), request.header(), &*request.data()),
        (41, &b"head"[..], &b"one two three"[..])
    );
    assert_eq!((request.data().as_ptr().addr() % 8, request.connection()), (0, pair.to_client));
    pair.server.context.respond(request, Message::new().with_header("ok")).unwrap();

    let response = pair.next_response();
    assert_eq!((response.serial(), response.header(), response.data_len()), (41, &b"ok"[..], 0));
    let sent = response.request();
    assert_eq!((sent.tag(), sent.entries()[1].tag, sent.serial()), (7, 2, Some(41)));
    assert!(sent.submitted_at().unwrap() <= response.received_at().unwrap());
    assert_eq!(pair.server.context.counters().frames_copied, 0, "it was read in place");
}

#[test]
fn every_size_around_the_limits_echoes() {
    let mut pair = Pair::new();
    for len in (0..130).chain(8185..8200) {
        let (header, data) = (pattern(1, if len > 8000 { 1024 } else { len % 11 }), pattern(len as u64, len));
        let response = pair.echo(Message::from(&data).with_header(&header));
        assert_eq!((response.header(), &*response.data()), (&header[..], &data[..]));
    }
    assert_eq!(pair.client.context.counters().rendezvous_sent, 7, "only beyond 8192 bytes");
}

#[test]
fn either_side_asks_and_answers_come_in_any_order() {
    let mut pair = Pair::new();
    for number in 0..3 {
        pair.server.context.request(pair.to_client, &[number]).unwrap();
    }
    let requests: Vec<_> =
        (0..3).map(|_| matched!(pair.at_client(), Event::Request(request) => request)).collect();
    for request in requests.into_iter().rev() {
        let answer = [request.data()[0] + 10];
        pair.client.context.respond(request, &answer).unwrap();
    }
    for number in (0..3).rev() {
        let response = matched!(pair.at_server(), Event::Response(response) => response);
        assert_eq!(
            (response.request().to_vec(), response.data().to_vec()),
            (vec![number], vec![number + 10])
        );
    }
}

#[test]
fn a_receipt_waits_for_the_application_and_precedes_the_response() {
    let mut pair = Pair::new();
    let serial = pair.request(Message::from("x").with_receipt());
    let request = pair.next_request();
    pair.server.context.respond(request, "y").unwrap();
    matched!(pair.at_client(), Event::Receipt { serial: which, .. } if which == serial);
    assert_eq!(pair.next_response().serial(), serial);

    let one_way = Message::from("z").with_receipt().with_notice();
    let serial = pair.client.context.send(pair.to_server, one_way).unwrap();
    (0..100).for_each(|_| pair.client.step());
    assert!(pair.client.events.is_empty(), "the server has not run");
    matched!(pair.at_server(), Event::Message(message) if *message.data() == *b"z");
    matched!(pair.at_client(), Event::Receipt { serial: which, .. } if which == serial);
    matched!(pair.at_client(), Event::Sent { message, .. } if message.to_vec() == b"z");
}

#[test]
fn an_idle_connection_holds_no_response() {
    let mut pair = Pair::new();
    pair.request("x");
    let request = pair.next_request();
    pair.server.context.respond(request, Message::from("y").with_notice()).unwrap();
    matched!(pair.at_server(), Event::Sent { message, .. } if message.to_vec() == b"y");
    drop(pair.next_response());
    drop(pair.echo("plain"));
    pair.settle();
    assert_eq!((pair.server_info().replies_owed, pair.client_info().unfinished_messages), (0, 0));
}

#[test]
fn a_dropped_request_fails_its_caller() {
    let mut pair = Pair::new();
    let serial = pair.request("x");
    drop(pair.next_request());
    let (which, error) = pair.next_failure();
    assert_eq!((which, error.kind()), (serial, ErrorKind::Unanswered));
    assert_eq!(error.into_message().unwrap().to_vec(), b"x");
}

#[test]
fn cancelling_has_one_outcome_wherever_the_request_is() {
    let mut pair = Pair::with(few(), patient(), patient().receive_messages(2));
    let [agreed, answered, queued] = ["a", "b", "c"].map(|text| pair.request(text));
    let [first, second] = [pair.next_request(), pair.next_request()];
    for serial in [queued, agreed, answered] {
        assert!(pair.client.context.cancel(pair.to_server, serial));
    }
    assert!(
        !pair.client.context.cancel(pair.to_server, queued)
            && !pair.client.context.cancel(pair.to_server, 99)
    );
    matched!(pair.next_failure(), (serial, error) if serial == queued && error.kind() == ErrorKind::Cancelled);

    matched!(pair.at_server(), Event::CancelRequested { serial, .. } if serial == agreed);
    matched!(pair.at_server(), Event::CancelRequested { serial, .. } if serial == answered);
    pair.server.context.respond_cancelled(first);
    pair.server.context.respond(second, "too late").unwrap();
    matched!(pair.next_failure(), (serial, error) if serial == agreed && error.kind() == ErrorKind::Cancelled);
    assert_eq!(pair.next_response().serial(), answered);
    pair.settle();
    assert!(pair.server.events.is_empty() && pair.client.events.is_empty());
}

#[test]
fn a_deadline_fails_the_request_once_and_its_late_response_is_dropped() {
    let mut pair = Pair::new();
    let serial = pair.request(Message::from("slow").with_timeout(Duration::from_millis(5)));
    let request = pair.next_request();
    matched!(pair.next_failure(), (which, error) if which == serial && error.kind() == ErrorKind::TimedOut);
    matched!(pair.at_server(), Event::CancelRequested { serial: which, .. } if which == serial);
    pair.server.context.respond(request, "late").unwrap();
    assert_eq!(*pair.echo("next").data(), *b"next");
    assert_eq!(pair.client_info().unfinished_messages, 0);

    let error =
        pair.client.context.call(pair.to_server, "nobody runs", Duration::from_millis(1)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
}

#[test]
fn a_batch_shares_sends_and_a_refusal_in_it_concerns_one_message() {
    let mut pair = Pair::new();
    let (id, before) = (pair.to_server, pair.client.context.counters().frames_sent);
    let outcomes: Vec<_> = pair.client.context.batch(|context| {
        let message =
            |number: u8| Message::from(&[number]).with_header(vec![0; if number == 20 { 1025 } else { 0 }]);
        (0..41).map(|number| context.send(id, message(number))).collect()
    });
    assert_eq!(pair.client.context.counters().frames_sent - before, 2);
    let refused: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
    let [refusal] = <[_; 1]>::try_from(refused).unwrap();
    assert_eq!(refusal.to_string(), "the message has 1025 bytes of header, but the limit is 1024");
    assert_eq!(refusal.into_message().unwrap().to_vec(), [20]);
    for number in (0..41).filter(|&number| number != 20) {
        matched!(pair.at_server(), Event::Message(message) if *message.data() == [number]);
    }
}

#[test]
fn limits_are_refused_by_name() {
    let mut pair = Pair::with(few(), patient(), patient().max_message_bytes(100));
    let entries = (0..257).fold(Message::new(), |message, _| message.with_data(Vec::new()));
    for (message, text) in
        [(entries, "257 entries"), (vec![0; 101].into(), "101 bytes of data, but the limit is 100")]
    {
        let error = pair.client.context.request(pair.to_server, message).unwrap_err();
        assert!(error.kind() == ErrorKind::TooLarge && error.to_string().contains(text), "{error}");
    }

    let early = pair.client.context.connect_with(&pair.listener.uri(), &patient()).unwrap();
    pair.client.context.request(early, vec![0; 101]).expect("the limit is not known yet");
    matched!(pair.at_client(), Event::Connected(_));
    assert_eq!(pair.next_failure().1.kind(), ErrorKind::TooLarge);
}

#[test]
fn a_request_cannot_be_answered_in_another_context() {
    let mut pair = Pair::new();
    pair.request("x");
    let request = pair.next_request();
    assert_eq!(pair.client.context.respond(request, "y").unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(pair.next_failure().1.kind(), ErrorKind::Unanswered);
}

#[test]
fn direct_transfers_follow_both_lists() {
    for windows in [true, false] {
        let mut pair = Pair::with(few().windows(windows), patient(), patient());
        let mut memory = pair.server.context.device().expose(600_000, Access::READ | Access::WRITE).unwrap();
        let key = pair.server.context.remote_key(pair.to_client, &mut memory).unwrap();
        let halves = [key.slice(300_000, 300_000).unwrap(), key.slice(0, 300_000).unwrap()];
        let (data, device) = (pattern(3, 600_000), pair.client.context.device().clone());

        let from = Message::from(registered(&device, &data[..7])).with_copy(&data[7..]);
        pair.client.context.write(pair.to_server, from, &halves).unwrap();
        matched!(pair.at_client(), Event::Transferred { message, .. } if message.to_vec() == data);
        let mut found = vec![0; 300_000];
        memory.read(0, &mut found).unwrap();
        assert!(found == data[300_000..]);

        let into = Message::from(vec![0; 100]).with_data(device.alloc(599_900).unwrap());
        pair.client.context.read(pair.to_server, into, &halves).unwrap();
        matched!(pair.at_client(), Event::Transferred { message, .. } if message.to_vec() == data);
        assert!(pair.server.events.is_empty());

        let short = pair.client.context.write(pair.to_server, &data, &halves[..1]).unwrap_err();
        assert!(short.to_string().contains("is 600000, but must be from 1 to 300000"), "{short}");
    }
}

#[test]
fn a_direct_transfer_with_a_wrong_key_fails_and_returns_its_buffer() {
    let mut pair = Pair::new();
    let buffer = pair.client.context.device().alloc(64).unwrap();
    pair.client
        .context
        .read(pair.to_server, buffer, &[bareverbs::RemoteBuffer::new(4096, 64, 0xbad)])
        .unwrap();
    let (_, error) = pair.next_failure();
    assert!(error.to_string().contains("remote access error"), "{error}");
    assert_eq!(error.into_message().unwrap().data_len(), 64);
}
