use crate::support::*;

fn keepalive() -> Option<Keepalive> {
    Some(Keepalive::new().idle(Duration::from_millis(20)).interval(Duration::from_millis(10)).probes(3))
}

#[test]
fn a_close_finishes_what_was_submitted_and_refuses_the_rest() {
    let mut pair = Pair::new();
    pair.client.context.set_tag(pair.to_server, 9).unwrap();
    pair.request(pattern(1, 100_000));
    pair.client.context.send(pair.to_server, "last").unwrap();
    pair.client.context.close(pair.to_server, PATIENCE);
    assert_eq!(pair.client.context.send(pair.to_server, "more").unwrap_err().kind(), ErrorKind::Closed);

    let (responder, message) = pair.next_request().into_message();
    matched!(pair.at_server(), Event::Message(_));
    pair.settle();
    assert_eq!(pair.server_info().state, ConnectionState::Closing);
    pair.server.context.respond(responder, message).unwrap();
    assert!(*pair.next_response().data() == pattern(1, 100_000));
    matched!(pair.at_client(), Event::Closed { error: None, tag: 9, .. });
    matched!(pair.at_client(), Event::SessionEnded(_));
    matched!(pair.at_server(), Event::Closed { error: None, .. });
    matched!(pair.at_server(), Event::SessionEnded(_));
    assert!(pair.client.context.info(pair.to_server).is_none());
}

#[test]
fn both_sides_can_close_at_once() {
    let mut pair = Pair::new();
    pair.client.context.close(pair.to_server, PATIENCE);
    pair.server.context.close(pair.to_client, PATIENCE);
    matched!(pair.at_client(), Event::Closed { error: None, .. });
    matched!(pair.at_server(), Event::Closed { error: None, .. });
}

/// The server never runs again. No other timeout is set, so only the deadline can end this.
#[test]
fn a_close_with_a_frozen_peer_ends_at_its_deadline_and_fails_each_call_once() {
    let mut pair = Pair::with(few(), reconnecting(), patient().receive_messages(4));
    let sizes = [8, 100_000, 2 << 20, 0, 5000, 100_000, 8];
    let serials = sizes.map(|len| pair.request(pattern(2, len)));
    let (start, deadline) = (Instant::now(), Duration::from_millis(50));
    pair.client.context.close(pair.to_server, deadline);
    for (expected, len) in serials.into_iter().zip(sizes) {
        let event = pair.client.context.next_event(PATIENCE).unwrap();
        let error = matched!(event, Some(Event::Failed { serial, error, .. }) if serial == expected => error);
        assert!(
            error.kind() == ErrorKind::TimedOut && error.into_message().unwrap().to_vec() == pattern(2, len)
        );
    }
    assert!(start.elapsed() >= deadline);
    matched!(pair.client.next(&mut []), Event::Closed { error: Some(_), .. });
    matched!(pair.client.next(&mut []), Event::SessionEnded(_));
    matched!(pair.client.context.next_event(Duration::from_millis(20)), Ok(None));
}

#[test]
fn a_response_to_a_client_that_has_gone_comes_back() {
    let mut pair = Pair::new();
    pair.request("x");
    let request = pair.next_request();
    let Pair { client, mut server, .. } = pair;
    drop(client);
    matched!(server.next(&mut []), Event::Closed { error: Some(error), .. } if error.kind() == ErrorKind::Disconnected);
    matched!(server.next(&mut []), Event::SessionEnded(_));
    assert_eq!(*request.data(), *b"x", "a message outlives its connection");
    server.context.respond(request, "y").unwrap();
    let error = matched!(server.next(&mut []), Event::Failed { is_response: true, error, .. } => error);
    assert_eq!(error.into_message().unwrap().to_vec(), b"y");
}

#[test]
fn a_silent_server_is_given_up_after_every_probe_and_other_connections_carry_on() {
    for in_mid_message in [false, true] {
        let mut pair = Pair::new();
        let mut silent = End::new(few());
        let listener = silent.context.bind_with(ANY_PORT, &Server::new(&patient())).unwrap();
        let doomed =
            pair.client.context.connect_with(&listener.uri(), &patient().keepalive(keepalive())).unwrap();
        matched!(pair.client.next(&mut [&mut silent]), Event::Connected(_));
        let to_client = matched!(silent.next(&mut []), Event::Connected(id) => id);
        if in_mid_message {
            silent.context.send(to_client, vec![0; 4 << 20]).unwrap();
            // The announcement has gone out, and the read will not be served.
            silent.soft.set_unplugged(true);
        }
        let error = matched!(pair.at_client(), Event::Closed { connection, error: Some(error), .. } if connection == doomed => error);
        if error.kind() == ErrorKind::TimedOut {
            assert!(error.to_string().contains("through 3 probes"), "{error}");
            assert_eq!(pair.client.context.counters().probes_sent, 3);
        } else {
            // On a slow machine the transport's own retries run out first.
            assert!(in_mid_message && error.to_string().contains("retries exceeded"), "{error}");
        }
        matched!(pair.at_client(), Event::SessionEnded(_));
        assert_eq!(*pair.echo("alive").data(), *b"alive");
    }
}

#[test]
fn a_peer_that_answers_probes_is_kept() {
    let mut pair = Pair::with(few(), patient().keepalive(keepalive()), patient());
    until(|| {
        pair.client.step();
        pair.server.step();
        pair.client.context.counters().probes_sent > 4
    });
    assert!(pair.client.events.is_empty());
}
