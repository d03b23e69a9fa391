//! The kernel's side of `RDMA_VERBS_IOCTL`, for a [`DeviceFile`](crate::DeviceFile) that stands in for it.

use std::io;
use std::ptr;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::ioctl::{Attribute, Header, INLINE_INPUT_BYTES, Method, attribute_flag};
use crate::discovery::Driver;

/// A request, as the device receives it. Its methods fail with the `errno` that the kernel gives.
#[derive(Debug)]
pub struct Call<'a> {
    method: Method,
    attributes: &'a mut [Attribute],
}

fn errno<T>(code: i32) -> io::Result<T> {
    Err(io::Error::from_raw_os_error(code))
}

impl<'a> Call<'a> {
    /// Checks the framing of a request for a device of `driver`.
    ///
    /// # Safety
    /// The request meets the contract of [`DeviceFile::ioctl`](crate::DeviceFile::ioctl), and each attribute is
    /// read only as the kind that it is.
    pub unsafe fn new(request: &'a mut [u8], driver: Driver) -> io::Result<Self> {
        let len = request.len();
        let Ok((header, rest)) = Header::mut_from_prefix(request) else { return errno(libc::EFAULT) };
        let Ok(attributes) = <[Attribute]>::mut_from_bytes_with_elems(rest, header.num_attrs.into()) else {
            return errno(libc::EINVAL);
        };
        if usize::from(header.length) != len || header.driver_id != driver.id() {
            return errno(libc::EINVAL);
        }
        if header.reserved1 != 0 || header.reserved2 != 0 {
            return errno(libc::EPROTONOSUPPORT);
        }
        Ok(Self { method: Method { object: header.object_id, id: header.method_id }, attributes })
    }

    /// What is asked for.
    pub fn method(&self) -> Method {
        self.method
    }

    fn position(&self, id: u16) -> io::Result<usize> {
        self.attributes.iter().position(|attribute| attribute.attr_id == id).map_or(errno(libc::EINVAL), Ok)
    }

    fn find(&self, id: u16) -> io::Result<&Attribute> {
        Ok(&self.attributes[self.position(id)?])
    }

    /// Whether the request has this attribute.
    pub fn has(&self, id: u16) -> bool {
        self.position(id).is_ok()
    }

    /// The length of an input, or the room for an output.
    pub fn size(&self, id: u16) -> io::Result<usize> {
        Ok(self.find(id)?.len.into())
    }

    /// The bytes of an input.
    pub fn bytes(&self, id: u16) -> io::Result<&[u8]> {
        let attribute = self.find(id)?;
        Ok(match attribute.len.into() {
            len @ ..=INLINE_INPUT_BYTES => &attribute.data.as_bytes()[..len],
            // SAFETY: the maker of this call has vouched for the request's pointers.
            len => unsafe {
                std::slice::from_raw_parts(ptr::with_exposed_provenance(attribute.data as usize), len)
            },
        })
    }

    /// An input that is exactly one `T`.
    pub fn input<T: FromBytes>(&self, id: u16) -> io::Result<T> {
        T::read_from_bytes(self.bytes(id)?).or(errno(libc::EINVAL))
    }

    /// An enumeration value or a set of flags.
    pub fn constant(&self, id: u16) -> io::Result<u64> {
        self.input(id)
    }

    /// The handle of an object, or a file descriptor.
    pub fn handle(&self, id: u16) -> io::Result<u32> {
        match self.find(id)? {
            &Attribute { len: 0, data, .. } => data.try_into().or(errno(libc::ENOENT)),
            _ => errno(libc::EINVAL),
        }
    }

    /// Fills an output, which must have room for all of `value`. The rest of it is left alone.
    pub fn output<T: IntoBytes + Immutable + ?Sized>(&mut self, id: u16, value: &T) -> io::Result<()> {
        let (attribute, bytes) = (&mut self.attributes[self.position(id)?], value.as_bytes());
        if usize::from(attribute.len) < bytes.len() {
            return errno(libc::ENOSPC);
        }
        let room = ptr::with_exposed_provenance_mut::<u8>(attribute.data as usize);
        // SAFETY: the maker of this call has vouched for the request's pointers.
        unsafe { room.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        attribute.flags |= attribute_flag::VALID_OUTPUT;
        Ok(())
    }

    /// Reports the handle or file descriptor that the call has created.
    pub fn created(&mut self, id: u16, number: u32) -> io::Result<()> {
        self.handle(id)?;
        self.attributes[self.position(id)?].data = number.into();
        Ok(())
    }
}
