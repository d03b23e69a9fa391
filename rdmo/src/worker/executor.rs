//! What append, scatter and flush do to one target's memory.
//!
//! Operations run one at a time, whoever sent them. One that is pending is called again, with the same
//! arguments and before any other, until it is ready; its writes need not have completed by then. So there is a
//! single order, every fence is met, and a cursor's write always follows the data that it covers.

use std::task::{Poll, ready};

use super::region::{Regions, WORD_BYTES};
use super::transfers::{Barrier, Wire};
use crate::Result;
use crate::error::error;
use crate::wire::request::{Append, Record};

struct Cursor {
    address: u64,
    /// A region that holds it. There may be several, which is why the address is the key.
    handle: u64,
    value: u64,
    has_moved: bool,
}

pub(super) struct Executor {
    pub(super) regions: Regions,
    /// Sorted by address.
    cursors: Vec<Cursor>,
    max_cursors: usize,
    /// Set while a full cache is being emptied.
    is_evicting: bool,
    /// Where the pending scatter's current record begins. The whole scatter has been checked.
    scatter_offset: Option<usize>,
    /// How much of the pending append's data, or of that record's, has been taken.
    written: usize,
}

impl Executor {
    pub(super) fn new(max_cursors: usize) -> Self {
        let regions = Regions::default();
        Self {
            regions,
            cursors: Vec::new(),
            max_cursors,
            is_evicting: false,
            scatter_offset: None,
            written: 0,
        }
    }

    pub(super) fn cached_cursors(&self) -> usize {
        self.cursors.len()
    }

    /// The cursor moves last, so an append that is refused leaves no hole.
    #[inline(always)]
    pub(super) fn append(&mut self, wire: &mut Wire, to: &Append, data: &[u8]) -> Poll<Result<()>> {
        self.regions.get(to.cursor_handle)?.check("the cursor", to.cursor_address, WORD_BYTES)?;
        let index = match self.cursors.binary_search_by_key(&to.cursor_address, |cursor| cursor.address) {
            Ok(index) if !self.is_evicting => index,
            _ => ready!(self.fetch_cursor(wire, to))?,
        };
        let (region, cursor) = (self.regions.get(to.data_handle)?, &mut self.cursors[index]);
        region.check("the appended data", cursor.value, data.len())?;
        let end = cursor.value + data.len() as u64;
        if cursor.value.max(cursor.address) < end.min(cursor.address + WORD_BYTES as u64) {
            return Poll::Ready(Err(error!(OutOfBounds, "the appended data would cover its own cursor")));
        }
        ready!(region.write(wire, cursor.value, data, &mut self.written));
        cursor.has_moved |= !data.is_empty();
        cursor.value = end;
        Poll::Ready(Ok(()))
    }

    /// Brings a cursor into the cache, and returns its index.
    #[cold]
    fn fetch_cursor(&mut self, wire: &mut Wire, to: &Append) -> Poll<Result<usize>> {
        let (address, handle) = (to.cursor_address, to.cursor_handle);
        if !address.is_multiple_of(WORD_BYTES as u64) {
            return Poll::Ready(Err(error!(
                InvalidInput,
                "the cursor at {address:#x} is not aligned to 8 bytes"
            )));
        }
        self.is_evicting |= self.cursors.len() >= self.max_cursors;
        if self.is_evicting {
            ready!(self.publish(wire));
            self.is_evicting = false;
        }
        let value = ready!(self.regions.get(handle)?.load(wire, address));
        let index = self.cursors.partition_point(|cursor| cursor.address < address);
        self.cursors.insert(index, Cursor { address, handle, value, has_moved: false });
        Poll::Ready(Ok(index))
    }

    pub(super) fn scatter(&mut self, wire: &mut Wire, count: u64, records: &[u8]) -> Poll<Result<()>> {
        let mut rest = match self.scatter_offset.take() {
            Some(offset) => &records[offset..],
            None => self.check_scatter(count, records).map(|()| records)?,
        };
        while !rest.is_empty() {
            let (record, behind) = Record::split(rest)?;
            let region = self.regions.get(record.handle)?;
            if region.write(wire, record.address, record.data, &mut self.written).is_pending() {
                self.scatter_offset = Some(records.len() - rest.len());
                return Poll::Pending;
            }
            rest = behind;
        }
        Poll::Ready(Ok(()))
    }

    fn check_scatter(&self, count: u64, mut records: &[u8]) -> Result<()> {
        for index in 0..count {
            let checked = Record::split(records).and_then(|(record, rest)| {
                self.regions.get(record.handle)?.check("its data", record.address, record.data.len())?;
                Ok(rest)
            });
            records = checked.map_err(|error| error.context(format_args!("record {index} of {count}")))?;
        }
        match records.len() {
            0 => Ok(()),
            left => Err(error!(InvalidInput, "the scatter has {left} bytes behind its {count} records")),
        }
    }

    /// Publishes the cursors. They and all earlier writes are in memory once the barrier has been passed.
    pub(super) fn flush(&mut self, wire: &mut Wire) -> Poll<Barrier> {
        ready!(self.publish(wire));
        wire.barrier()
    }

    /// As [`flush`](Self::flush), but is ready only when nothing is under way any more.
    pub(super) fn quiesce(&mut self, wire: &mut Wire) -> Poll<()> {
        ready!(self.publish(wire));
        wire.settle()
    }

    /// Writes the cursors back, and forgets each as it goes.
    fn publish(&mut self, wire: &mut Wire) -> Poll<()> {
        while let Some(cursor) = self.cursors.last() {
            if cursor.has_moved {
                let region = self.regions.get(cursor.handle).expect("deregistration empties the cache first");
                ready!(region.store(wire, cursor.address, cursor.value));
            }
            self.cursors.pop();
        }
        Poll::Ready(())
    }
}
