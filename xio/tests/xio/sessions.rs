use std::collections::HashSet;
use std::sync::mpsc;

use crate::support::*;

fn screening() -> (End, End, Listener) {
    let mut server = End::new(few());
    let listener = server.context.bind_with(ANY_PORT, &Server::screening(&patient())).unwrap();
    (End::new(few()), server, listener)
}

fn knock(client: &mut End, server: &mut End) -> Box<SessionRequest> {
    matched!(server.next(&mut [client]), Event::SessionRequest(request) => request)
}

fn closed(client: &mut End, server: &mut End) -> Error {
    let error = matched!(client.next(&mut [server]), Event::Closed { error: Some(error), .. } => error);
    matched!(client.next(&mut []), Event::SessionEnded(_));
    error
}

#[test]
fn accepting_carries_the_resource_and_private_data_and_early_sends_wait() {
    let (mut client, mut server, listener) = screening();
    let (asked, answered) = (pattern(1, MAX_PRIVATE_BYTES), pattern(2, MAX_PRIVATE_BYTES));
    let id = client
        .context
        .connect_with(&format!("{}/a/b", listener.uri()), &patient().private_data(asked.clone()))
        .unwrap();
    client.context.send(id, "early").unwrap();
    let request = knock(&mut client, &mut server);
    assert_eq!((request.resource(), request.private_data()), ("/a/b", &asked[..]));
    assert_eq!(client.context.info(id).unwrap().state, ConnectionState::Connecting);
    assert_eq!(server.context.accept(&request, &[0; 3841], &[]).unwrap_err().kind(), ErrorKind::InvalidInput);
    server.context.accept(&request, &answered, &[]).unwrap();
    assert_eq!(server.context.reject(&request, &[]).unwrap_err().kind(), ErrorKind::Closed);

    matched!(client.next(&mut [&mut server]), Event::Connected(_));
    let info = client.context.info(id).unwrap();
    assert!(
        info.is_leading && info.session.private_data() == answered && info.peer_addr == listener.local_addr()
    );
    let accepted = matched!(server.next(&mut []), Event::Connected(id) => server.context.info(id).unwrap());
    assert_eq!((&accepted.session, Some(accepted.peer_addr)), (request.session(), info.local_addr));
    matched!(server.next(&mut [&mut client]), Event::Message(message) if *message.data() == *b"early");
}

#[test]
fn the_path_has_the_sessions_traffic_class_or_else_the_contexts_and_its_source() {
    let source = std::net::IpAddr::from([127, 0, 0, 1]);
    for (options, class) in [(patient(), 0x20), (patient().traffic_class(0x68).source(source), 0x68)] {
        let pair = Pair::with(few().traffic_class(0x20), options, patient());
        assert_eq!([pair.client_info(), pair.server_info()].map(|info| info.traffic_class), [Some(class); 2]);
        assert_eq!(pair.server_info().peer_addr.ip(), source);
    }
}

#[test]
fn a_rejection_carries_private_data_and_returns_what_was_queued() {
    let (mut client, mut server, listener) = screening();
    let id = client.context.connect_with(&listener.uri(), &patient()).unwrap();
    client.context.request(id, "early").unwrap();
    let request = knock(&mut client, &mut server);
    server.context.reject(&request, b"not today").unwrap();
    matched!(client.next(&mut [&mut server]), Event::Failed { error, .. } if error.kind() == ErrorKind::Rejected);
    assert_eq!(closed(&mut client, &mut server).rejection(), Some(&b"not today"[..]));
}

#[test]
fn a_redirection_is_followed_but_not_for_ever() {
    let (mut client, mut server, listener) = screening();
    let mut other = End::new(few());
    let elsewhere = format!("{}/moved", other.context.bind(ANY_PORT).unwrap().uri());
    let id = client.context.connect_with(&listener.uri(), &patient()).unwrap();
    let request = knock(&mut client, &mut server);
    server.context.redirect(&request, &elsewhere).unwrap();
    matched!(client.next(&mut [&mut server, &mut other]), Event::Connected(_));
    assert_eq!(client.context.info(id).unwrap().session.uri(), elsewhere);

    client.context.connect_with(&listener.uri(), &patient()).unwrap();
    for _ in 0..9 {
        let request = knock(&mut client, &mut server);
        server.context.redirect(&request, &listener.uri()).unwrap();
    }
    assert!(closed(&mut client, &mut server).to_string().contains("more than 8 redirections"));
}

#[test]
fn nobody_listening_and_no_answer_are_told_apart() {
    let (mut client, mut server, listener) = screening();
    client
        .context
        .connect_with(&listener.uri(), &patient().connect_timeout(Duration::from_millis(50)))
        .unwrap();
    assert_eq!(closed(&mut client, &mut server).kind(), ErrorKind::TimedOut);
    server.context.unbind(&listener);
    client.context.connect_with(&listener.uri(), &patient()).unwrap();
    assert_eq!(closed(&mut client, &mut server).kind(), ErrorKind::Refused);
}

#[test]
fn portals_spread_a_session_over_threads_and_it_ends_once() {
    let (server, (reports, reported)) = (Server::screening(&patient()), mpsc::channel());
    let (ended, endings) = mpsc::channel();
    let worker = |number: u8| {
        let (server, reports, ended) = (server.clone(), reports.clone(), ended.clone());
        std::thread::spawn(move || {
            let mut context = Context::with_options(&soft0(), &few()).unwrap();
            reports.send((context.bind_with(ANY_PORT, &server).unwrap().uri(), context.handle())).unwrap();
            context.run(PATIENCE, |context, event| {
                match event {
                    Event::Request(request) => {
                        let tag = context.info(request.connection()).unwrap().session.tag();
                        context.respond(request, &[number, tag as u8])?;
                    }
                    Event::SessionEnded(session) => ended.send(session).unwrap(),
                    _ => {}
                }
                Ok(())
            })
        })
    };
    let workers = [0, 1, 2].map(worker);
    let (portals, handles): (Vec<_>, Vec<_>) = reported.iter().take(3).unzip();
    let (mut client, mut lead) = (End::new(few()), End::new(few()));
    let listener = lead.context.bind_with(ANY_PORT, &server).unwrap();
    let first = client.context.connect_with(&listener.uri(), &patient()).unwrap();
    let session = client.context.info(first).unwrap().session;
    assert_eq!(client.context.join(&session, None).unwrap_err().kind(), ErrorKind::InvalidInput);
    let request = knock(&mut client, &mut lead);
    request.session().set_tag(77);
    lead.context.accept(&request, &[], &portals.iter().map(String::as_str).collect::<Vec<_>>()).unwrap();
    matched!(client.next(&mut [&mut lead]), Event::Connected(_));

    let ask = |portal| {
        let session = session.clone();
        let asking = move || {
            let mut context = Context::with_options(&soft0(), &few()).unwrap();
            let id = context.join(&session, portal).unwrap();
            let answer = context.call(id, "", PATIENCE).unwrap().data().to_vec();
            context.shutdown(PATIENCE, |_, _| Ok(())).unwrap();
            answer
        };
        std::thread::spawn(asking).join().unwrap()
    };
    let first_answer = client.context.call(first, "", PATIENCE).unwrap().data().to_vec();
    assert_eq!(ask(Some(3)), first_answer);
    let answers: HashSet<_> = [ask(None), ask(None), ask(None)].into();
    assert_eq!(answers, [vec![0, 77], vec![1, 77], vec![2, 77]].into());
    assert_eq!((server.session_count(), session.connection_count()), (1, 1));

    client.context.shutdown(PATIENCE, |_, _| Ok(())).unwrap();
    assert_eq!(&endings.recv_timeout(PATIENCE).unwrap(), request.session());
    handles.iter().for_each(Handle::stop);
    workers.into_iter().for_each(|worker| worker.join().unwrap().unwrap());
    assert!(endings.try_recv().is_err() && server.session_count() == 0);
    assert_eq!(lead.context.join(&session, None).unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn more_than_a_hundred_connections_work_and_the_limit_refuses_the_next() {
    let options = |limit| ContextOptions::new().max_connections(limit).receive_depth(4).spare_buffers(0);
    let (mut client, mut server) = (End::new(options(111)), End::new(options(110)));
    let uri = server.context.bind_with(ANY_PORT, &Server::new(&patient())).unwrap().uri();
    for _ in 0..110 {
        let id = client.context.connect_with(&uri, &patient()).unwrap();
        client.context.request(id, "x").unwrap();
    }
    let mut responses = 0;
    until(|| {
        client.step();
        server.step();
        while let Some(event) = server.events.pop_front() {
            if let Event::Request(request) = event {
                server.context.respond(request, "y").unwrap();
            }
        }
        responses += client.events.drain(..).filter(|event| matches!(event, Event::Response(_))).count();
        responses == 110
    });
    client.context.connect_with(&uri, &patient()).unwrap();
    assert_eq!(client.context.connect(&uri).unwrap_err().kind(), ErrorKind::Exhausted);
    let error = closed(&mut client, &mut server);
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("limit of 110"), "{error}");
}

#[test]
fn options_out_of_range_are_refused_by_name() {
    let device = soft0();
    let contexts = [
        (few().max_connections(0), "max_connections is 0"),
        (few().receive_depth(3), "receive_depth is 3, but must be from 4 to 4096"),
        (few().inline_bytes(u32::MAX), "inline_bytes"),
        (few().cpu(100_000), "cannot pin the thread to CPU 100000"),
    ];
    for (options, text) in contexts {
        let error = Context::with_options(&device, &options).unwrap_err();
        assert!(error.to_string().contains(text), "{error}");
    }
    let mut context = Context::with_options(&device, &few()).unwrap();
    let sessions = [
        (patient().receive_messages(65_537), "receive_messages is 65537"),
        (patient().send_bytes(0), "send_bytes is 0"),
        (patient().private_data(vec![0; 3841]), "private_data is 3841"),
        (patient().keepalive(Some(Keepalive::new().probes(0))), "number of probes is 0"),
    ];
    for (options, text) in sessions {
        let connecting = context.connect_with("rdma://127.0.0.1:1", &options.clone()).unwrap_err();
        let binding = context.bind_with(ANY_PORT, &Server::new(&options)).unwrap_err();
        assert!(connecting.to_string().contains(text) && binding.to_string().contains(text), "{binding}");
    }
}
