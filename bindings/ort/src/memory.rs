//! The one allocator, and the one kind of memory.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::LazyLock;

use ort_sys::{
    OrtAllocator, OrtAllocatorType, OrtApi, OrtMemType, OrtMemoryInfo, OrtSession, OrtStatusPtr,
    OrtValue,
};

use crate::handle::text;
use crate::status::{Failure, Result, give, try_give};

/// Stands for the processor's memory. Nothing reads through it.
pub const MAIN_MEMORY: *mut OrtMemoryInfo = ptr::dangling_mut();

static ALLOCATOR: LazyLock<OrtAllocator> = LazyLock::new(|| {
    // SAFETY: the fields are a number and optional functions. Which of them exist depends on the
    // features that other crates ask for, so they cannot be listed.
    let empty: OrtAllocator = unsafe { std::mem::zeroed() };
    OrtAllocator {
        version: ort_sys::ORT_API_VERSION,
        Alloc: Some(allocate),
        Free: Some(free),
        Info: Some(describe),
        ..empty
    }
});

pub fn install(api: &mut OrtApi) {
    api.GetAllocatorWithDefaultOptions = GetAllocatorWithDefaultOptions;
    api.CreateAllocator = CreateAllocator;
    api.CreateMemoryInfo = CreateMemoryInfo;
    api.CompareMemoryInfo = CompareMemoryInfo;
    api.MemoryInfoGetName = MemoryInfoGetName;
    api.MemoryInfoGetId = MemoryInfoGetId;
    api.MemoryInfoGetMemType = MemoryInfoGetMemType;
    api.GetTensorMemoryInfo = GetTensorMemoryInfo;
}

unsafe extern "system" fn allocate(_: *mut OrtAllocator, bytes: usize) -> *mut c_void {
    libc::malloc(bytes)
}

unsafe extern "system" fn free(_: *mut OrtAllocator, block: *mut c_void) {
    libc::free(block);
}

unsafe extern "system" fn describe(_: *const OrtAllocator) -> *const OrtMemoryInfo {
    MAIN_MEMORY
}

/// A copy that the caller frees through the allocator.
pub unsafe fn allocated_copy<T: Copy>(items: &[T]) -> Result<*mut T> {
    if items.is_empty() {
        return Ok(ptr::null_mut());
    }
    let copy = libc::malloc(size_of_val(items)).cast::<T>();
    if copy.is_null() {
        return Err(Failure::new("out of memory"));
    }
    copy.copy_from(items.as_ptr(), items.len());
    Ok(copy)
}

pub unsafe fn allocated_text(text: &str) -> Result<*mut c_char> {
    Ok(allocated_copy(&[text.as_bytes(), &[0]].concat())?.cast())
}

unsafe extern "system" fn GetAllocatorWithDefaultOptions(
    out: *mut *mut OrtAllocator,
) -> OrtStatusPtr {
    give(out, ptr::from_ref(&*ALLOCATOR).cast_mut())
}

unsafe extern "system" fn CreateAllocator(
    _: *const OrtSession,
    _: *const OrtMemoryInfo,
    out: *mut *mut OrtAllocator,
) -> OrtStatusPtr {
    GetAllocatorWithDefaultOptions(out)
}

unsafe extern "system" fn CreateMemoryInfo(
    device: *const c_char,
    _: OrtAllocatorType,
    _id: c_int,
    _: OrtMemType,
    out: *mut *mut OrtMemoryInfo,
) -> OrtStatusPtr {
    try_give(out, || match text(device)? {
        "Cpu" => Ok(MAIN_MEMORY),
        other => Err(Failure::lacking(&format!("the device {other:?}"))),
    })
}

unsafe extern "system" fn CompareMemoryInfo(
    _: *const OrtMemoryInfo,
    _: *const OrtMemoryInfo,
    difference: *mut c_int,
) -> OrtStatusPtr {
    give(difference, 0)
}

unsafe extern "system" fn MemoryInfoGetName(
    _: *const OrtMemoryInfo,
    out: *mut *const c_char,
) -> OrtStatusPtr {
    give(out, c"Cpu".as_ptr())
}

unsafe extern "system" fn MemoryInfoGetId(
    _: *const OrtMemoryInfo,
    out: *mut c_int,
) -> OrtStatusPtr {
    give(out, 0)
}

unsafe extern "system" fn MemoryInfoGetMemType(
    _: *const OrtMemoryInfo,
    out: *mut OrtMemType,
) -> OrtStatusPtr {
    give(out, OrtMemType::OrtMemTypeDefault)
}

unsafe extern "system" fn GetTensorMemoryInfo(
    _: *const OrtValue,
    out: *mut *const OrtMemoryInfo,
) -> OrtStatusPtr {
    give(out, MAIN_MEMORY.cast_const())
}
