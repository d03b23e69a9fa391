use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bareverbs::Driver;
use bareverbs::cm::CmOptions;
use bareverbs::task::{ConnectionId, Engine, EngineOptions, Event};
use bareverbs::{Device, QpOptions};
use bareverbs_softnic::{SoftDevice, SoftOptions};

pub const PATIENCE: Duration = Duration::from_secs(120);
/// For waits that must time out.
pub const MOMENT: Duration = Duration::from_millis(20);

pub fn soft0() -> Device {
    Device::open("soft0").unwrap()
}

/// A device whose faults the test controls.
pub fn faulty(settings: SoftOptions) -> (Device, Arc<SoftDevice>) {
    let soft = SoftDevice::open(&settings).unwrap();
    (Device::from_file("soft0", Driver::MLX5, soft.clone()).unwrap(), soft)
}

pub fn options() -> EngineOptions {
    EngineOptions::new()
        .queue_pair(QpOptions::new().send_depth(4).receive_depth(4))
        .by_address(CmOptions::new().timeout(PATIENCE))
}

/// Connects an engine to itself by address, and returns the client's end and the server's.
pub fn connect(engine: &mut Engine, address: impl std::net::ToSocketAddrs) -> (ConnectionId, ConnectionId) {
    let (client, mut server) = (engine.connect(address, &[]).unwrap(), None);
    loop {
        match engine.wait(PATIENCE).unwrap() {
            Event::Request(incoming) => server = Some(engine.accept(incoming, &[]).unwrap()),
            Event::Connected(id) if Some(id) == server => return (client, id),
            Event::Connected(id) if id == client => {}
            other => panic!("unexpected {other:?}"),
        }
    }
}

/// An empty folder, removed on drop.
pub struct Folder(PathBuf);

impl Folder {
    pub fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let name = format!("connections-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        std::fs::create_dir_all(&path).unwrap();
        Self(path)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn names(&self) -> Vec<String> {
        std::fs::read_dir(&self.0)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}
