//! Connections whose descriptors travel out of band, and every kind of task over them.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bareverbs::task::{ConnectionId, Engine, EngineOptions, Event};
use bareverbs::{
    Access, Completion, Descriptor, Device, ErrorKind, Operation, QpOptions, Refusal, RemoteBuffer, Request,
    Source, Status,
};

use super::support::{
    Case, Outcome, PATIENCE, cases, contents, equal, filled, patient, pattern, require, returned, same_bytes,
};

pub const CASES: &[Case] =
    cases![rc_tasks, dc_tasks, remote_bounds, shared_receives, failure_closes, shutdown];

fn engine(device: &Device) -> Result<Engine> {
    let options = EngineOptions::new().queue_pair(QpOptions::new().send_depth(8)).shared_receives(8);
    Ok(Engine::new(device, &options.by_descriptor(patient()).spin_before_sleep(std::time::Duration::ZERO))?)
}

/// What arrives after a descriptor has been pasted into a mail.
fn carried<D: Descriptor>(descriptor: &D) -> Result<D> {
    let text = descriptor.to_text();
    let (first, second) = text.split_at(text.len() / 2);
    Ok(D::from_text(&format!("\u{feff}  {first}\r\n\t{second}\r\n"))?)
}

fn connect(a: &mut Engine, b: &mut Engine) -> Result<(ConnectionId, ConnectionId)> {
    let ((at_a, of_a), (at_b, of_b)) = (a.export()?, b.export()?);
    a.connect_exported(at_a, &carried(&of_b)?)?;
    b.connect_exported(at_b, &carried(&of_a)?)?;
    Ok((at_a, at_b))
}

fn next_task(engine: &mut Engine, connection: ConnectionId) -> Result<Completion> {
    match engine.wait(PATIENCE)? {
        Event::Completed(from, task) if from == connection => Ok(task),
        other => bail!("expected a task of {connection}, not {other:?}"),
    }
}

fn run<P: Source>(engine: &mut Engine, connection: ConnectionId, request: Request<P>) -> Result<Completion> {
    engine.submit(connection, request).map_err(bareverbs::Error::from)?;
    Ok(next_task(engine, connection)?.into_result()?)
}

fn rc_tasks(device: &Device) -> Outcome {
    let (mut a, mut b) = (engine(device)?, engine(device)?);
    let (to_b, from_a) = connect(&mut a, &mut b)?;
    every_task((&mut a, to_b), (&mut b, from_a))
}

fn dc_tasks(device: &Device) -> Outcome {
    let (mut a, mut b) = (engine(device)?, engine(device)?);
    let exported = b.export_dc();
    require(
        !exported.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported),
        "the device has no DC",
    )?;
    let (target, destination) = exported?;
    let to_b = a.connect_dc(&carried(&destination)?)?;
    every_task((&mut a, to_b), (&mut b, target))
}

fn every_task((a, to_b): (&mut Engine, ConnectionId), (b, from_a): (&mut Engine, ConnectionId)) -> Outcome {
    let (device, bytes) = (a.device().clone(), pattern(1, 3000));
    for immediate in [None, Some(0x0102_0304)] {
        b.post_shared_receive(0, device.alloc(bytes.len())?)?;
        let data = filled(&device, &bytes)?;
        let request = match immediate {
            Some(immediate) => Request::send_with_immediate(data, immediate),
            None => Request::send(data),
        };
        drop(run(a, to_b, request.unsignalled())?);
        let receive = next_task(b, from_a)?.into_result()?;
        equal("the immediate", receive.immediate(), immediate)?;
        same_bytes("the message", &returned(receive)?, &bytes)?;
    }

    let rights = if device.limits().atomics { Access::all() } else { Access::READ | Access::WRITE };
    let memory = device.expose(bytes.len(), rights)?;
    let remote = carried(&memory.remote())?;
    b.post_shared_receive(0, ())?;
    drop(run(a, to_b, Request::write(filled(&device, &bytes[..1000])?, remote))?);
    drop(run(
        a,
        to_b,
        Request::write_with_immediate(filled(&device, &bytes[1000..])?, remote.slice(1000, 2000)?, 7),
    )?);
    let receive = next_task(b, from_a)?.into_result()?;
    equal(
        "the notice",
        (receive.operation(), receive.immediate(), receive.received_len()),
        (Operation::ReceiveWrite, Some(7), 2000),
    )?;
    same_bytes("what was written", &contents(&memory)?, &bytes)?;
    same_bytes(
        "what was read",
        &returned(run(a, to_b, Request::read(device.alloc(bytes.len())?, remote))?)?,
        &bytes,
    )?;

    if device.limits().atomics {
        memory.write(0, &40u64.to_ne_bytes())?;
        let old = returned(run(a, to_b, Request::fetch_add(device.alloc(8)?, remote, 2))?)?;
        same_bytes("the word before the addition", &old, &40u64.to_ne_bytes())?;
        let old = returned(run(a, to_b, Request::compare_swap(old, remote, 42, 9))?)?;
        same_bytes("the word before the swap", &old, &42u64.to_ne_bytes())?;
        same_bytes("the word after it", &contents(&memory)?[..8], &9u64.to_ne_bytes())?;
    }
    Ok(())
}

/// An imported region refuses an overrun here, where it costs no connection.
fn remote_bounds(device: &Device) -> Outcome {
    let (mut a, mut b) = (engine(device)?, engine(device)?);
    let (to_b, _) = connect(&mut a, &mut b)?;
    let memory = device.expose(64, Access::WRITE)?;
    let remote: RemoteBuffer = carried(&memory.remote())?;
    ensure!(
        remote.slice(60, 5).is_err() && remote.slice(u64::MAX, 2).is_err(),
        "a slice overruns the region"
    );
    let refused =
        a.submit(to_b, Request::write(b"12345", remote.slice(60, 4)?)).err().context("5 bytes fit 4")?;
    ensure!(matches!(refused.refusal(), Refusal::RemoteTooShort { .. }), "{refused}");
    run(&mut a, to_b, Request::write(b"1234", remote.slice(60, 4)?)).map(drop)
}

fn shared_receives(device: &Device) -> Outcome {
    let (mut clients, mut server) = (engine(device)?, engine(device)?);
    let pairs = (0..5).map(|_| connect(&mut clients, &mut server)).collect::<Result<Vec<_>>>()?;
    (0..5).try_for_each(|id| anyhow::Ok(server.post_shared_receive(id, ())?))?;
    for number in [3, 0, 4, 1, 2] {
        let (client, at_server) = pairs[number];
        drop(run(&mut clients, client, Request::send_with_immediate((), number as u32))?);
        equal("the sender", next_task(&mut server, at_server)?.immediate(), Some(number as u32))?;
    }
    Ok(())
}

/// The failed task comes first, then those behind it, and then the end with the cause.
fn failure_closes(device: &Device) -> Outcome {
    let (mut a, mut b) = (engine(device)?, engine(device)?);
    let (to_b, _) = connect(&mut a, &mut b)?;
    let read_only = device.expose(8, Access::READ)?;
    a.submit(to_b, Request::write(b"no", read_only.remote()).id(1))?;
    a.submit(to_b, Request::send(device.alloc(8)?).id(2))?;
    for expected in [(1, Status::RemoteAccess), (2, Status::Flushed)] {
        let task = next_task(&mut a, to_b)?;
        equal("the next task", (task.id(), task.status()), expected)?;
    }
    match a.wait(PATIENCE)? {
        Event::Closed(_, Some(cause)) => {
            equal("the cause", cause.kind(), ErrorKind::Completion(Status::RemoteAccess))
        }
        other => bail!("expected the end, not {other:?}"),
    }
}

/// Writes that complete, a send that finds no receive, and receives that find no message.
fn shutdown(device: &Device) -> Outcome {
    let (mut a, mut b) = (engine(device)?, engine(device)?);
    let ((writing, _), (sending, _)) = (connect(&mut a, &mut b)?, connect(&mut a, &mut b)?);
    let memory = device.expose(8, Access::WRITE)?;
    for id in 0..3 {
        a.submit(writing, Request::write(device.alloc(8)?, memory.remote()).id(id))?;
        a.submit(sending, Request::send(device.alloc(8)?).id(3 + id))?;
        a.post_shared_receive(6 + id, device.alloc(8)?)?;
    }
    let mut tasks = vec![next_task(&mut a, writing)?];
    tasks.extend(a.shutdown(Duration::from_millis(100)));
    tasks.sort_by_key(Completion::id);
    equal("the tasks", tasks.iter().map(Completion::id).collect::<Vec<_>>(), (0..9).collect())?;
    ensure!(tasks[3..].iter().all(|task| task.status() == Status::Flushed), "{tasks:?}");
    tasks.into_iter().try_for_each(|task| returned(task).map(drop))
}
