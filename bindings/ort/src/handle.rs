//! The C API's opaque pointers, arrays and strings.

use std::ffi::{CStr, c_char};
use std::path::PathBuf;

use ort_sys::os_char;

use crate::status::{Failure, Result};

/// What one kind of opaque pointer points to.
pub trait Handle: Sized {
    type Opaque;

    fn into_handle(self) -> *mut Self::Opaque {
        Box::into_raw(Box::new(self)).cast()
    }

    unsafe fn get<'a>(handle: *const Self::Opaque) -> &'a Self {
        &*handle.cast()
    }

    unsafe fn get_mut<'a>(handle: *mut Self::Opaque) -> &'a mut Self {
        &mut *handle.cast()
    }
}

pub unsafe extern "system" fn release<T: Handle>(handle: *mut T::Opaque) {
    if !handle.is_null() {
        drop(Box::from_raw(handle.cast::<T>()));
    }
}

/// An empty array may have a null pointer.
pub unsafe fn array<'a, T>(start: *const T, length: usize) -> &'a [T] {
    match length {
        0 => &[],
        _ => std::slice::from_raw_parts(start, length),
    }
}

/// Writes as many items as there is room for.
pub unsafe fn fill<T>(start: *mut T, room: usize, items: impl IntoIterator<Item = T>) {
    for (index, item) in items.into_iter().take(room).enumerate() {
        start.add(index).write(item);
    }
}

pub unsafe fn text<'a>(start: *const c_char) -> Result<&'a str> {
    CStr::from_ptr(start).to_str().map_err(Failure::invalid)
}

#[cfg(not(windows))]
pub unsafe fn path(start: *const os_char) -> PathBuf {
    use std::os::unix::ffi::OsStrExt;
    std::ffi::OsStr::from_bytes(CStr::from_ptr(start).to_bytes()).into()
}

#[cfg(windows)]
pub unsafe fn path(start: *const os_char) -> PathBuf {
    use std::os::windows::ffi::OsStringExt;
    std::ffi::OsString::from_wide(array(start, libc::wcslen(start))).into()
}
