//! A ConnectX in software.

pub mod cm;

use std::io;
use std::sync::Arc;

use bareverbs_uverbs::DeviceFile;

/// Opens `soft0`.
pub fn open() -> io::Result<Arc<dyn DeviceFile>> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "the software device has no engine yet"))
}
