use crate::support::*;

#[test]
fn registered_memory_travels_with_no_copy_and_comes_back() {
    let mut pair = Pair::new();
    let data = pattern(1, 1 << 20);
    let mut buffer = registered(pair.client.context.device(), &data);
    buffer.select(5..).unwrap();
    let address = buffer.address();
    let response = pair.echo(Message::from(buffer).with_header("big"));
    assert!(response.header() == b"big" && *response.data() == data[5..]);
    matched!(&response.request().entries()[0].data, Data::Buffer(buffer) if buffer.address() == address);
    assert_eq!([&pair.client, &pair.server].map(|end| end.context.counters().bytes_copied), [0, 0]);
}

#[test]
fn lists_of_256_mixed_entries_arrive_by_every_route() {
    for options in [few(), few().windows(false), few().registered_pool(false)] {
        let mut pair = Pair::with(options, patient(), patient());
        let device = pair.client.context.device().clone();
        let shared = registered(&device, &pattern(9, 5000)).freeze();
        let message = (0..256).fold(Message::new(), |message, index| match index % 4 {
            _ if index == 100 => message.with_data(pattern(index, (1 << 20) + 1)),
            _ if index == 101 => message.with_data(shared.slice(0..0).unwrap()),
            0 => message.with_data(registered(&device, &pattern(index, 1 + index as usize))),
            1 => message.with_data(shared.slice(index as usize..).unwrap()),
            _ => message.with_data(pattern(index, index as usize % 7 * 100)),
        });
        let data = message.to_vec();
        let response = pair.echo(message);
        assert!(*response.data() == data && response.request().to_vec() == data);
        matched!(&response.request().entries()[100].data, Data::Bytes(_));
    }
}

#[test]
fn a_gibibyte_arrives() {
    let mut pair = Pair::new();
    let data = pattern(2, 4 << 20);
    let piece = registered(pair.client.context.device(), &data).freeze();
    let message = (0..256).fold(Message::new(), |message, _| message.with_data(piece.clone()));
    pair.client.context.send(pair.to_server, message).unwrap();
    let message = matched!(pair.at_server(), Event::Message(message) => message);
    assert_eq!(message.data_len(), MAX_MESSAGE_BYTES);
    assert!(message.data().chunks(data.len()).all(|chunk| chunk == data));
}

#[test]
fn small_messages_wait_behind_large_ones() {
    let mut pair = Pair::new();
    let sizes = [3 << 20, 1, 9000, 0, 1 << 20, 100_000, 8];
    for len in sizes {
        pair.client.context.send(pair.to_server, pattern(4, len)).unwrap();
    }
    for len in sizes {
        matched!(pair.at_server(), Event::Message(message) if *message.data() == pattern(4, len));
    }
}

#[test]
fn the_receiver_supplies_buffers_and_the_context_tops_them_up() {
    let mut pair = Pair::new();
    let device = pair.server.context.device().clone();
    pair.server.context.supply_buffers(move |announcement| {
        assert_eq!((announcement.header(), announcement.data_len() % 10_000), (&b"h"[..], 0));
        for tag in [1, 2] {
            announcement.supply(device.alloc(12_000).unwrap(), tag);
        }
    });
    for (len, shape) in
        [(10_000, &[(10_000, 1), (0, 2)][..]), (30_000, &[(12_000, 1), (12_000, 2), (6000, 0)])]
    {
        pair.client.context.send(pair.to_server, Message::from(pattern(5, len)).with_header("h")).unwrap();
        let message = matched!(pair.at_server(), Event::Message(message) => message.into_message());
        assert!(message.to_vec() == pattern(5, len));
        assert_eq!(
            message.entries().iter().map(|entry| (entry.data.len(), entry.tag)).collect::<Vec<_>>(),
            shape
        );
    }
}

#[test]
fn a_response_of_any_size_lands_in_the_requesters_buffer() {
    let mut pair = Pair::new();
    for len in [3, 5000, 50_000] {
        let buffer = pair.client.context.device().alloc(4000).unwrap();
        let place = buffer.as_ptr();
        let response = pair.echo(Message::from(pattern(6, len)).with_response_buffer(buffer));
        assert_eq!(response.chunks().next().unwrap().as_ptr(), place);
        assert!(*response.data() == pattern(6, len));
    }
}

#[test]
fn rendezvous_can_be_forced_and_memory_of_another_device_works() {
    let mut pair = Pair::new();
    assert_eq!(*pair.echo(Message::from(registered(&soft0(), b"tiny")).with_rendezvous()).data(), *b"tiny");
    assert_eq!(pair.client.context.counters().rendezvous_sent, 1);
}

#[test]
fn a_message_that_times_out_while_it_can_be_read_comes_back_later() {
    let mut pair = Pair::new();
    let data = pattern(7, 100_000);
    let buffer = registered(pair.client.context.device(), &data);
    pair.request(Message::from(buffer).with_timeout(Duration::from_millis(1)));
    let error = matched!(pair.client.next(&mut []), Event::Failed { error, .. } => error);
    assert!(error.kind() == ErrorKind::TimedOut && error.into_message().is_none());
    matched!(pair.at_client(), Event::Sent { message, .. } if message.to_vec() == data);
}

#[test]
fn nothing_is_left_on_the_device() {
    let mut pair = Pair::new();
    drop(pair.echo(pattern(8, 100_000)));
    pair.request(pattern(8, 2 << 20));
    let devices = [pair.client.soft.clone(), pair.server.soft.clone()];
    drop(pair);
    assert_eq!(devices.map(|device| device.object_count()), [0, 0]);
}
