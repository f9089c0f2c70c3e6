//! What a file says about its model.

use std::ffi::c_char;
use std::ptr;

use ort_sys::{OrtAllocator, OrtApi, OrtModelMetadata, OrtStatusPtr};
use tindra::onnx::Metadata;

use crate::handle::{Handle, release, text};
use crate::memory::{allocated_copy, allocated_text};
use crate::status::{Result, give, try_give};

impl Handle for Metadata {
    type Opaque = OrtModelMetadata;
}

pub fn install(api: &mut OrtApi) {
    api.ModelMetadataGetDescription = ModelMetadataGetDescription;
    api.ModelMetadataGetProducerName = ModelMetadataGetProducerName;
    api.ModelMetadataGetGraphName = ModelMetadataGetGraphName;
    api.ModelMetadataGetDomain = ModelMetadataGetDomain;
    api.ModelMetadataGetVersion = ModelMetadataGetVersion;
    api.ModelMetadataLookupCustomMetadataMap = ModelMetadataLookupCustomMetadataMap;
    api.ModelMetadataGetCustomMetadataMapKeys = ModelMetadataGetCustomMetadataMapKeys;
    api.ReleaseModelMetadata = release::<Metadata>;
}

unsafe extern "system" fn ModelMetadataGetDescription(
    metadata: *const OrtModelMetadata,
    _: *mut OrtAllocator,
    out: *mut *mut c_char,
) -> OrtStatusPtr {
    try_give(out, || {
        allocated_text(Metadata::get(metadata).description())
    })
}

unsafe extern "system" fn ModelMetadataGetProducerName(
    metadata: *const OrtModelMetadata,
    _: *mut OrtAllocator,
    out: *mut *mut c_char,
) -> OrtStatusPtr {
    try_give(out, || allocated_text(Metadata::get(metadata).producer()))
}

unsafe extern "system" fn ModelMetadataGetGraphName(
    metadata: *const OrtModelMetadata,
    _: *mut OrtAllocator,
    out: *mut *mut c_char,
) -> OrtStatusPtr {
    try_give(out, || allocated_text(Metadata::get(metadata).name()))
}

unsafe extern "system" fn ModelMetadataGetDomain(
    metadata: *const OrtModelMetadata,
    _: *mut OrtAllocator,
    out: *mut *mut c_char,
) -> OrtStatusPtr {
    try_give(out, || allocated_text(Metadata::get(metadata).domain()))
}

unsafe extern "system" fn ModelMetadataGetVersion(
    metadata: *const OrtModelMetadata,
    out: *mut i64,
) -> OrtStatusPtr {
    give(out, Metadata::get(metadata).version())
}

unsafe extern "system" fn ModelMetadataLookupCustomMetadataMap(
    metadata: *const OrtModelMetadata,
    _: *mut OrtAllocator,
    key: *const c_char,
    out: *mut *mut c_char,
) -> OrtStatusPtr {
    try_give(out, || match Metadata::get(metadata).property(text(key)?) {
        Some(value) => allocated_text(value),
        None => Ok(ptr::null_mut()),
    })
}

unsafe extern "system" fn ModelMetadataGetCustomMetadataMapKeys(
    metadata: *const OrtModelMetadata,
    _: *mut OrtAllocator,
    out: *mut *mut *mut c_char,
    count: *mut i64,
) -> OrtStatusPtr {
    try_give(out, || {
        let properties = Metadata::get(metadata).properties();
        let keys = properties.map(|(key, _)| allocated_text(key));
        let keys = keys.collect::<Result<Vec<_>>>()?;
        count.write(keys.len() as i64);
        allocated_copy(&keys)
    })
}
