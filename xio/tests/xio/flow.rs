use crate::support::*;

/// Sends until the queue is full even after both sides have done all they can. Returns how many were taken.
fn fill(pair: &mut Pair, len: usize) -> u64 {
    let mut taken = 0;
    loop {
        let before = taken;
        loop {
            match pair.client.context.send(pair.to_server, pattern(taken, len)) {
                Ok(_) => taken += 1,
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::Full);
                    assert!(error.into_message().unwrap().to_vec() == pattern(taken, len));
                    break;
                }
            }
        }
        if taken == before {
            return taken;
        }
        pair.settle();
        pair.client.events.clear();
    }
}

fn drain(pair: &mut Pair, count: u64, len: usize) {
    for number in 0..count {
        matched!(pair.at_server(), Event::Message(message) if *message.data() == pattern(number, len));
    }
    matched!(pair.at_client(), Event::Writable(id) if id == pair.to_server);
}

#[test]
fn a_slow_receiver_stops_the_sender_at_exactly_the_limits_in_messages() {
    let mut pair = Pair::with(few(), patient().send_messages(5), patient().receive_messages(100));
    assert_eq!(fill(&mut pair, 10), 105);
    assert_eq!((pair.server_info().held_messages, pair.client_info().unfinished_messages), (100, 5));
    assert!(pair.server.context.counters().frames_copied > 0, "held messages pin no more registered memory");
    drain(&mut pair, 105, 10);
}

#[test]
fn and_in_bytes() {
    let mut pair = Pair::with(few(), patient().send_bytes(40_000), patient().receive_bytes(60_000));
    assert_eq!(fill(&mut pair, 20_000), 5);
    assert_eq!((pair.server_info().held_bytes, pair.client_info().unfinished_bytes), (60_000, 40_000));
    drain(&mut pair, 5, 20_000);
}

#[test]
fn a_message_larger_than_every_window_goes_alone() {
    let tight = || patient().send_bytes(10).receive_bytes(10).receive_messages(1);
    let mut pair = Pair::with(few(), tight(), tight());
    for seed in 0..3 {
        assert!(*pair.echo(pattern(seed, 50_000)).data() == pattern(seed, 50_000));
    }
}

#[test]
fn a_send_queue_deeper_than_16_bits_holds() {
    let mut pair = Pair::with(few(), patient().send_messages(70_000), patient().receive_messages(32_768));
    let id = pair.to_server;
    let taken = pair.client.context.batch(|context| std::iter::from_fn(|| context.send(id, "").ok()).count());
    assert_eq!(taken, 70_000);
    for serial in 0..70_000 {
        matched!(pair.at_server(), Event::Message(message) if message.serial() == serial);
    }
}

#[test]
fn held_responses_stop_the_responder_and_then_the_requester() {
    let mut pair = Pair::with(few(), patient().receive_messages(3), patient().receive_messages(4));
    for _ in 0..20 {
        pair.request("x");
    }
    for _ in 0..7 {
        let request = pair.next_request();
        pair.server.context.respond(request, "y").unwrap();
    }
    pair.settle();
    assert_eq!(
        (pair.client.events.len(), pair.server.events.len(), pair.server_info().replies_owed),
        (3, 0, 4)
    );
    pair.client.events.clear();
    drop(pair.next_request());
}

/// Both sides flood each other with requests through the narrowest of everything.
#[test]
fn two_full_windows_do_not_deadlock() {
    let tight = || patient().receive_messages(1).send_messages(300);
    let mut pair = Pair::with(few().receive_depth(4).spare_buffers(0), tight(), tight());
    for number in 0..300 {
        let len = if number % 10 == 0 { 9000 } else { 200 };
        pair.request(vec![0; len]);
        pair.server.context.request(pair.to_client, vec![0; len]).unwrap();
    }
    let mut responses = 0;
    until(|| {
        for end in [&mut pair.client, &mut pair.server] {
            end.step();
            match end.events.pop_front() {
                Some(Event::Request(request)) => end.context.respond(request, "y").unwrap(),
                Some(event) => matched!(event, Event::Response(_) => responses += 1),
                None => {}
            }
        }
        responses == 600
    });
}

/// Replies come at once, and reopen the window, while no send has completed.
#[test]
fn credits_do_not_outrun_the_send_queue() {
    let mut pair = Pair::with(few(), patient().send_messages(4), patient());
    pair.client.soft.set_completions_held(true);
    let mut answered = 0;
    let mut serve = |pair: &mut Pair| {
        while let Some(event) = pair.server.events.pop_front() {
            pair.server.context.respond(matched!(event, Event::Request(request) => request), "y").unwrap();
        }
        while let Some(event) = pair.client.events.pop_front() {
            matched!(&event, Event::Response(_) | Event::Writable(_));
            answered += u32::from(matches!(event, Event::Response(_)));
        }
        answered
    };
    let mut taken = 0;
    while pair.client.context.request(pair.to_server, "x").is_ok() {
        taken += 1;
        assert!(taken < 1000, "the caller meets back-pressure");
        for _ in 0..4 {
            pair.server.step();
            pair.client.step();
            serve(&mut pair);
        }
        if pair.client.context.counters().messages_sent < u64::from(taken) {
            break;
        }
    }
    while pair.client.context.request(pair.to_server, "x").is_ok() {
        taken += 1;
    }
    assert_eq!(pair.client_info().unfinished_messages, 4);

    // More sends than the client has receives for, so its credits have to get out.
    let id = pair.to_client;
    pair.server
        .context
        .batch(|context| (0..48).try_for_each(|_| context.send(id, vec![0; 8000]).map(drop)))
        .unwrap();
    until(|| {
        pair.server.step();
        pair.client.context.poll(|_, event| matched!(event, Event::Message(_) => Ok(()))).unwrap();
        pair.server.context.counters().messages_sent == u64::from(taken - 4) + 48
    });

    pair.client.soft.set_completions_held(false);
    until(|| {
        pair.server.step();
        pair.client.step();
        pair.client.events.retain(|event| !matches!(event, Event::Message(_)));
        serve(&mut pair) == taken
    });
}
