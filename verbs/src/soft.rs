//! Faults on demand, for your own tests.
//!
//! [`Device::soft`](crate::Device::soft) gives the [`SoftDevice`] behind an open `soft0`. Its faults concern that
//! open device alone, so tests that run side by side do not disturb each other.
//!
//! ```
//! use std::time::Duration;
//! use bareverbs::soft::{Resource, When};
//! use bareverbs::{Access, Device, ErrorKind, QpOptions, Request, Status};
//!
//! let device = Device::open("soft0")?;
//! let soft = device.soft().expect("this is soft0");
//! let mut cq = device.completion_queue(256)?;
//! let mut qp = device.queue_pair(&cq, &QpOptions::new())?;
//! qp.connect(&qp.endpoint())?;
//! let target = device.expose(64, Access::WRITE)?;
//!
//! soft.fail_requests(When::Nth(2), Status::RemoteAccess)?;
//! for status in [Status::Success, Status::RemoteAccess, Status::Flushed] {
//!     qp.post(Request::write(b"data", target.remote()))?;
//!     assert_eq!(cq.wait(Duration::from_secs(60))?.status(), status);
//! }
//!
//! soft.set_limit(Resource::RegisteredBytes, Some(1 << 20));
//! assert_eq!(device.alloc(2 << 20).unwrap_err().kind(), ErrorKind::Exhausted);
//!
//! soft.remove();
//! assert_eq!(device.alloc(64).unwrap_err().kind(), ErrorKind::DeviceRemoved);
//! # Ok::<(), bareverbs::Error>(())
//! ```
//!
//! To fail the opening itself, or to change the [`SoftOptions`], open a [`SoftDevice`] first and pass it to
//! [`Device::from_file`](crate::Device::from_file).

pub use bareverbs_softnic::{Resource, SoftDevice, SoftOptions, Violation, When};

use crate::mlx5::cqe::Syndrome;
use crate::{Error, Status};

/// Fails for [`Status::Success`] and [`Status::Other`], which no failed CQE carries.
impl TryFrom<Status> for Syndrome {
    type Error = Error;

    fn try_from(status: Status) -> Result<Self, Error> {
        Self::from_code(status.code())
            .ok_or_else(|| Error::invalid(format_args!("no CQE fails with \"{status}\"")))
    }
}
