//! Reads Triton's `config.pbtxt`, and refuses what cannot be honoured.
//!
//! Settings that only tune Triton's threads and batches are accepted and have no effect, since the
//! host shares its threads and measures its batches.

use std::io::ErrorKind;
use std::path::Path;

use super::layout::CONFIG_FILE;
use crate::proto::instance_group::Kind;
use crate::proto::queue_policy::TimeoutAction;
use crate::proto::version_policy::Choice;
use crate::proto::{ModelConfig, parse_config};

const LARGEST_CONFIG: u64 = 1 << 20;

/// The `parameters` that tune ONNX Runtime without changing its results.
const TUNING_PARAMETERS: [&str; 9] = [
    "enable_mem_arena",
    "enable_mem_pattern",
    "execution_mode",
    "inter_op_thread_count",
    "intra_op_thread_count",
    "memory.enable_memory_arena_shrinkage",
    "session.inter_op.allow_spinning",
    "session.intra_op.allow_spinning",
    "session.use_device_allocator_for_initializers",
];

/// A file's bytes, or `None` if there is no such file.
pub(super) fn read_small(path: &Path, largest: u64) -> Result<Option<Vec<u8>>, String> {
    let unreadable = |error| format!("cannot read {path:?}: {error}");
    match std::fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(unreadable(error)),
        Ok(about) if !about.is_file() || about.len() > largest => {
            Err(format!("{path:?} is not a file of at most {largest} bytes"))
        }
        Ok(_) => std::fs::read(path).map(Some).map_err(unreadable),
    }
}

/// A text file as editors save it, with or without a byte-order mark.
pub(super) fn read_text(path: &Path, largest: u64) -> Result<Option<String>, String> {
    let Some(bytes) = read_small(path, largest)? else {
        return Ok(None);
    };
    let text = String::from_utf8(bytes).map_err(|_| format!("{path:?} is not UTF-8 text"))?;
    Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
}

/// The configuration in a model's folder, if it has one.
pub(super) fn read(folder: &Path) -> Result<Option<ModelConfig>, String> {
    let path = folder.join(CONFIG_FILE);
    let Some(text) = read_text(&path, LARGEST_CONFIG)? else {
        return Ok(None);
    };
    let config = parse_config(&text).map_err(|problem| {
        format!("{path:?} is malformed, or has a setting that Tindra lacks: {problem}")
    })?;
    match unsupported_setting(&config) {
        Some(setting) => Err(format!(
            "{path:?} has {setting}, which Tindra cannot honour"
        )),
        None => Ok(Some(config)),
    }
}

fn unsupported_setting(config: &ModelConfig) -> Option<String> {
    if !["", "onnxruntime", "tindra"].contains(&&*config.backend) {
        return Some(format!("backend {:?}", config.backend));
    }
    if !["", "onnxruntime_onnx"].contains(&&*config.platform) {
        return Some(format!("platform {:?}", config.platform));
    }
    let mut parameters = config.parameters.keys();
    if let Some(name) = parameters.find(|name| !TUNING_PARAMETERS.contains(&name.as_str())) {
        return Some(format!("the parameter {name:?}"));
    }

    let batching = config.dynamic_batching.clone().unwrap_or_default();
    let policies = batching.priority_queue_policy.values();
    let mut policies = policies.chain(&batching.default_queue_policy);
    let delays = policies.any(|policy| policy.timeout_action() == TimeoutAction::Delay);
    let wants_gpu = config.instance_group.iter().any(|x| x.kind() == Kind::Gpu);
    let is_ragged = config.input.iter().any(|input| input.allow_ragged_batch);
    let has_shape_tensor = config.input.iter().any(|input| input.is_shape_tensor)
        || config.output.iter().any(|output| output.is_shape_tensor);
    let caches = config.response_cache.is_some_and(|cache| cache.enable);
    let is_decoupled = config.model_transaction_policy.is_some_and(|x| x.decoupled);
    let settings = [
        (config.max_batch_size < 0, "a negative max_batch_size"),
        (wants_gpu, "an instance_group of KIND_GPU"),
        (is_ragged, "allow_ragged_batch"),
        (has_shape_tensor, "is_shape_tensor"),
        (batching.preserve_ordering, "preserve_ordering"),
        (
            batching.priority_levels > 0
                && batching.default_priority_level > batching.priority_levels,
            "a default_priority_level above its priority_levels",
        ),
        (delays, "timeout_action: DELAY"),
        (caches, "response_cache"),
        (is_decoupled, "a decoupled model_transaction_policy"),
    ];
    let found = settings.into_iter().find(|(is_set, _)| *is_set);
    found.map(|(_, setting)| setting.to_owned())
}

/// The names of the settings that are accepted and ignored.
pub(super) fn settings_without_effect(config: &ModelConfig, name: &str) -> Vec<&'static str> {
    let batching = config.dynamic_batching.clone().unwrap_or_default();
    let settings = [
        (!["", name].contains(&&*config.name), "name"),
        (!config.instance_group.is_empty(), "instance_group"),
        (config.optimization.is_some(), "optimization"),
        (!config.parameters.is_empty(), "parameters"),
        (
            !batching.preferred_batch_size.is_empty(),
            "preferred_batch_size",
        ),
        (
            batching.max_queue_delay_microseconds > 0,
            "max_queue_delay_microseconds",
        ),
    ];
    let set = settings.into_iter().filter(|(is_set, _)| *is_set);
    set.map(|(_, setting)| setting).collect()
}

/// Whether the policy wants `version`, given how many later ones are being served.
pub(super) fn wants_version(config: Option<&ModelConfig>, version: u64, later: usize) -> bool {
    match config.and_then(|config| config.version_policy.as_ref()?.choice.as_ref()) {
        None => later == 0,
        Some(Choice::Latest(latest)) => later < latest.num_versions.max(1) as usize,
        Some(Choice::All(_)) => true,
        Some(Choice::Specific(specific)) => {
            i64::try_from(version).is_ok_and(|version| specific.versions.contains(&version))
        }
    }
}
