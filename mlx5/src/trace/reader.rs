//! Reading a trace, a record at a time.

use std::fmt::Display;
use std::io::{self, Read};

use zerocopy::FromBytes;

use super::{Header, Kind, MAGIC, VERSION};

/// One thing that a process did to a queue.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// What it was.
    pub kind: Kind,
    /// When, in nanoseconds on the host's monotonic clock.
    pub time_ns: u64,
    /// The id of the process.
    pub process: u32,
    /// The number of the queue pair, the shared receive queue or the completion queue.
    pub queue: u32,
    /// The WQE's counter, or the completion queue's consumer index.
    pub position: u32,
    /// The WQE, the CQE or the doorbell, as the device sees it.
    pub bytes: Vec<u8>,
}

/// The records of a trace, in the order in which they were written. It ends after an error.
#[derive(Debug)]
pub struct Reader<R> {
    input: R,
    /// `None` after an error.
    offset: Option<u64>,
}

fn invalid(message: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.to_string())
}

impl<R: Read> Reader<R> {
    /// Checks that `input`, which should be buffered, is a trace of a version that this release reads.
    pub fn new(input: R) -> io::Result<Self> {
        let mut reader = Self { input, offset: Some(MAGIC.len() as u64 + 1) };
        match reader.read_up_to(MAGIC.len() + 1)?.strip_prefix(MAGIC) {
            Some([VERSION]) => Ok(reader),
            Some([version]) => Err(invalid(format_args!(
                "the trace has version {version}, and this release reads version {VERSION}"
            ))),
            _ => Err(invalid("it is not a trace; BAREVERBS_TRACE=FILE records one")),
        }
    }

    fn read_up_to(&mut self, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len);
        (&mut self.input).take(len as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn read_record(&mut self, offset: u64) -> io::Result<Option<Record>> {
        let cut_short = || invalid(format_args!("the trace ends within the record at byte {offset}"));
        let header = self.read_up_to(size_of::<Header>())?;
        if header.is_empty() {
            return Ok(None);
        }
        let header = Header::read_from_bytes(&header).map_err(|_| cut_short())?;
        let kind = Kind::from_code(header.kind).ok_or_else(|| {
            invalid(format_args!("the record at byte {offset} is of unknown kind {}", header.kind))
        })?;
        let bytes = self.read_up_to(header.len.get().into())?;
        if bytes.len() < usize::from(header.len.get()) {
            return Err(cut_short());
        }
        self.offset = Some(offset + (size_of::<Header>() + bytes.len()) as u64);
        let Header { time_ns, process, queue, position, .. } = header;
        let (time_ns, process, queue, position) = (time_ns.get(), process.get(), queue.get(), position.get());
        Ok(Some(Record { kind, time_ns, process, queue, position, bytes }))
    }
}

impl<R: Read> Iterator for Reader<R> {
    type Item = io::Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        let offset = self.offset.take()?;
        self.read_record(offset).transpose()
    }
}
