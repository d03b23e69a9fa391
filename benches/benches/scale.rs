//! CPU time and memory for 1,000 and for 10,000 queue pairs, regions and connections on `soft0`.
//!
//! Each figure comes from a fresh process. With `--check` it fails unless the cost of each object stays level.

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;

use bareverbs::cm::CmOptions;
use bareverbs::task::{Engine, EngineOptions, Event};
use bareverbs::{Access, Device, QpOptions, Request};
use bareverbs_xio::{self as xio, Context, ContextOptions, SessionOptions};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::time::{ClockId, clock_gettime};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
type Role = fn(&Device, usize, &mut Meter) -> Result;

const COUNTS: [usize; 2] = [1_000, 10_000];
const ROUNDS: usize = 3;
/// Quadratic growth would give 10. Caches and the kernel's tables account for some rise.
const MOST_GROWTH: f64 = 3.0;
/// A cost below this, in µs or KiB for each object, is noise.
const FLOOR: f64 = 1.0;
const PATIENCE: Duration = Duration::from_secs(120);
/// How many connections are being made at a time.
const WINDOW: usize = 64;
const COLUMNS: [&str; 4] = ["create, µs", "use, µs", "destroy, µs", "memory, KiB"];

/// The roles of a case run side by side, and the first tells the second its address.
const CASES: [&[(&str, Role)]; 4] = [
    &[("queue pairs", queue_pairs)],
    &[("regions", regions)],
    &[("connections, server", engine_server), ("connections, client", engine_client)],
    &[("xio sessions, server", xio_server), ("xio sessions, client", xio_client)],
];

/// The CPU time of each phase, over all of the process's threads, and the most resident memory after any.
struct Meter {
    laps: Vec<Duration>,
    resident_kib: Vec<usize>,
}

impl Meter {
    fn lap(&mut self) -> Result {
        self.laps.push(clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID)?.into());
        let pages: usize =
            std::fs::read_to_string("/proc/self/statm")?.split(' ').nth(1).ok_or("statm")?.parse()?;
        self.resident_kib.push(pages * bareverbs::uverbs::page_size() / 1024);
        Ok(())
    }

    fn costs(&self, count: usize) -> impl Iterator<Item = f64> {
        let times = self.laps.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1e6);
        let growth = self.resident_kib.iter().max().map(|most| (most - self.resident_kib[0]) as f64);
        times.chain(growth).map(move |total| total / count as f64)
    }
}

fn shallow() -> QpOptions {
    QpOptions::new().send_depth(16).receive_depth(16)
}

/// Connected in pairs. Each has a completion waiting when it is dropped.
fn queue_pairs(device: &Device, count: usize, meter: &mut Meter) -> Result {
    let mut cq = device.completion_queue(32 * count as u32)?;
    let mut qps =
        (0..count).map(|_| device.queue_pair(&cq, &shallow())).collect::<bareverbs::Result<Vec<_>>>()?;
    for [first, second] in qps.as_chunks_mut().0 {
        first.connect(&second.endpoint())?;
        second.connect(&first.endpoint())?;
    }
    meter.lap()?;
    for is_polled in [true, false] {
        qps.iter_mut().try_for_each(|qp| qp.post_receive(0, ()))?;
        qps.iter_mut().try_for_each(|qp| qp.post(Request::send(()).signalled(is_polled)))?;
        (0..2 * count).take_while(|_| is_polled).try_for_each(|_| cq.wait(PATIENCE)?.check())?;
    }
    meter.lap()
}

/// A page each, which is written once.
fn regions(device: &Device, count: usize, meter: &mut Meter) -> Result {
    let mut cq = device.completion_queue(32)?;
    let mut qp = device.queue_pair(&cq, &shallow())?;
    qp.connect(&qp.endpoint())?;
    let regions =
        (0..count).map(|_| device.expose(4096, Access::WRITE)).collect::<bareverbs::Result<Vec<_>>>()?;
    meter.lap()?;
    for region in &regions {
        qp.post(Request::write(b"data", region.remote()))?;
        cq.wait(PATIENCE)?.check()?;
    }
    meter.lap()
}

fn engine(device: &Device, count: usize) -> Result<Engine> {
    let options = EngineOptions::new().max_connections(count as u32).queue_pair(shallow());
    Ok(Engine::new(
        device,
        &options.by_address(CmOptions::new().timeout(PATIENCE)).spin_before_sleep(Duration::ZERO),
    )?)
}

fn server_address() -> Result<String> {
    Ok(io::stdin().lines().next().ok_or("there is no address")??)
}

/// It answers one message on each connection.
fn engine_server(device: &Device, count: usize, meter: &mut Meter) -> Result {
    let mut engine = engine(device, count)?;
    let listener = engine.listen("127.0.0.1:0")?;
    println!("{}", listener.local_addr());
    let (mut accepted, mut answered, mut closed) = (0, 0, 0);
    while closed < count {
        let phase = match engine.wait(PATIENCE)? {
            Event::Request(incoming) => {
                let connection = engine.accept(incoming, &[])?;
                engine.post_receive(connection, 0, ())?;
                &mut accepted
            }
            Event::Completed(from, task) if task.is_receive() => {
                task.check()?;
                engine.submit(from, Request::send(()))?;
                &mut answered
            }
            Event::Closed(..) => {
                closed += 1;
                continue;
            }
            _ => continue,
        };
        *phase += 1;
        if *phase == count {
            meter.lap()?;
        }
    }
    Ok(())
}

/// In the end all its connections fail at once, each with receives posted.
fn engine_client(device: &Device, count: usize, meter: &mut Meter) -> Result {
    let (mut engine, address, mut connections) = (engine(device, count)?, server_address()?, Vec::new());
    for connected in 0..count {
        while connections.len() < count.min(connected + WINDOW) {
            connections.push(engine.connect(&*address, &[])?);
        }
        let Event::Connected(_) = engine.wait(PATIENCE)? else {
            return Err("a connection has failed".into());
        };
    }
    meter.lap()?;
    for &connection in &connections {
        engine.post_receive(connection, 0, ())?;
        engine.submit(connection, Request::send(()))?;
    }
    for _ in 0..2 * count {
        let Event::Completed(_, task) = engine.wait(PATIENCE)? else {
            return Err("a connection has closed".into());
        };
        task.check()?;
    }
    meter.lap()?;
    for &connection in &connections {
        (0..4).try_for_each(|id| engine.post_receive(connection, id, ()))?;
    }
    device.soft().ok_or("this is not soft0")?.fail_queue_pairs();
    while engine.connections().next().is_some() {
        engine.wait(PATIENCE)?;
    }
    Ok(())
}

/// With the smallest buffers, so that the bookkeeping shows.
fn context(device: &Device, count: usize) -> Result<(Context, SessionOptions)> {
    let options = ContextOptions::new().max_connections(count as u32).spin_before_sleep(Duration::ZERO);
    let context = Context::with_options(device, &options.receive_depth(4).spare_buffers(0).inline_bytes(0))?;
    Ok((context, SessionOptions::new().connect_timeout(PATIENCE).close_timeout(PATIENCE)))
}

/// Handles events until `count` of them have counted.
fn await_events(context: &mut Context, count: usize, counts: fn(&xio::Event) -> bool) -> Result {
    let mut left = count;
    while left > 0 {
        let event = context.next_event(PATIENCE)?.ok_or("nothing happens")?;
        left -= usize::from(counts(&event));
        match event {
            xio::Event::Request(request) => context.respond(request, "")?,
            xio::Event::Closed { error: Some(error), .. } => return Err(error.into()),
            _ => {}
        }
    }
    Ok(())
}

fn xio_server(device: &Device, count: usize, meter: &mut Meter) -> Result {
    let (mut context, options) = context(device, count)?;
    println!("{}", context.bind_with("rdma://127.0.0.1:0", &xio::Server::new(&options))?.uri());
    await_events(&mut context, count, |event| matches!(event, xio::Event::Connected(_)))?;
    meter.lap()?;
    await_events(&mut context, count, |event| matches!(event, xio::Event::Request(_)))?;
    meter.lap()?;
    await_events(&mut context, count, |event| matches!(event, xio::Event::Closed { .. }))
}

fn xio_client(device: &Device, count: usize, meter: &mut Meter) -> Result {
    let ((mut context, options), uri, mut connections) =
        (context(device, count)?, server_address()?, Vec::new());
    for connected in 0..count {
        while connections.len() < count.min(connected + WINDOW) {
            connections.push(context.connect_with(&uri, &options)?);
        }
        await_events(&mut context, 1, |event| matches!(event, xio::Event::Connected(_)))?;
    }
    meter.lap()?;
    connections.iter().try_for_each(|&connection| context.request(connection, "").map(drop))?;
    await_events(&mut context, count, |event| matches!(event, xio::Event::Response(_)))?;
    meter.lap()?;
    connections.iter().for_each(|&connection| context.close(connection, PATIENCE));
    await_events(&mut context, count, |event| matches!(event, xio::Event::Closed { .. }))
}

/// Plays one role, and prints its costs.
fn play(name: &str, count: usize) -> Result {
    let (_, role) = CASES.iter().copied().flatten().find(|(role, _)| *role == name).ok_or("no such role")?;
    // Each end of a connection holds a socket.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let (device, mut meter) = (Device::open("soft0")?, Meter { laps: Vec::new(), resident_kib: Vec::new() });
    meter.lap()?;
    role(&device, count, &mut meter)?;
    meter.lap()?;
    meter.costs(count).for_each(|cost| println!("{cost}"));
    Ok(())
}

/// The costs of each role.
fn measure(roles: &[(&str, Role)], count: usize) -> Result<Vec<Vec<f64>>> {
    let start = |name: &str| -> Result<(Child, _)> {
        let mut command = Command::new(env::current_exe()?);
        let mut child = command
            .args(["--role", name, &count.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let lines = BufReader::new(child.stdout.take().ok_or("no output")?).lines();
        Ok((child, lines))
    };
    let mut players = roles.iter().map(|(name, _)| start(name)).collect::<Result<Vec<_>>>()?;
    if let [(_, server), (client, _)] = &mut players[..] {
        writeln!(
            client.stdin.take().ok_or("no input")?,
            "{}",
            server.next().ok_or("the server has failed")??
        )?;
    }
    let finish = |(mut child, lines): (Child, io::Lines<_>)| {
        let costs = lines.map(|line| Ok(line?.parse()?)).collect();
        if child.wait()?.success() { costs } else { Err("a role has failed".into()) }
    };
    players.into_iter().map(finish).collect()
}

fn least_of_rounds(roles: &[(&str, Role)], count: usize) -> Result<Vec<Vec<f64>>> {
    let mut least = measure(roles, count)?;
    for _ in 1..ROUNDS {
        let costs = measure(roles, count)?.concat();
        least.iter_mut().flatten().zip(costs).for_each(|(least, cost)| *least = least.min(cost));
    }
    Ok(least)
}

fn main() -> Result<ExitCode> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    if let [flag, name, count] = &arguments[..]
        && flag == "--role"
    {
        return play(name, count.parse()?).map(|()| ExitCode::SUCCESS);
    }
    let filter = arguments.iter().find(|argument| !argument.starts_with('-')).map_or("", String::as_str);
    let mut is_linear = true;
    println!(
        "| For each of {} and of {} | {} |\n|---|---|---|---|---|",
        COUNTS[0],
        COUNTS[1],
        COLUMNS.join(" | ")
    );
    for roles in CASES.into_iter().filter(|roles| roles[0].0.contains(filter)) {
        let (few, many) = (least_of_rounds(roles, COUNTS[0])?, least_of_rounds(roles, COUNTS[1])?);
        for ((name, _), (few, many)) in roles.iter().zip(few.iter().zip(&many)) {
            let cells = few.iter().zip(many).map(|(few, many)| {
                let is_level = *many <= MOST_GROWTH * few.max(FLOOR);
                is_linear &= is_level;
                format!("{few:.1}, {many:.1}{}", if is_level { "" } else { " (not linear)" })
            });
            println!("| {name} | {} |", cells.collect::<Vec<_>>().join(" | "));
        }
    }
    let fails = !is_linear && arguments.iter().any(|argument| argument == "--check");
    Ok(if fails { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
