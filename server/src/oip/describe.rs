//! What the server says of itself and of its models.

use std::time::{Duration, UNIX_EPOCH};

use tindra::runtime::Tally;

use super::datatype;
use crate::failure::Answer;
use crate::proto::{
    InferStatistics, ModelConfig, ModelIndex, ModelInput, ModelMetadataResponse, ModelOutput,
    ModelStatistics, ModelStatisticsResponse, RepositoryIndexResponse, ServerMetadataResponse,
    StatisticDuration, TensorMetadata,
};
use crate::repository::interface::{ANY, ServedPort};
use crate::repository::{Repository, ServedModel};
use crate::statistics::{Outcome, Total};

/// The protocol's name for an ONNX model, whatever runs it.
const PLATFORM: &str = "onnxruntime_onnx";
/// The `max_batch_size` that clients are told of a model that batches without a limit.
const NOMINAL_BATCH: usize = 1024;

pub(crate) fn server() -> ServerMetadataResponse {
    let extensions = [
        "binary_tensor_data",
        "classification",
        "model_configuration",
        "model_repository",
        "schedule_policy",
        "statistics",
    ];
    ServerMetadataResponse {
        name: "tindra".to_owned(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        extensions: extensions.map(str::to_owned).into(),
    }
}

/// The protocol cannot say that a rank is unknown, so that is given as a vector.
fn dims(port: &ServedPort) -> &[i64] {
    port.dims.as_deref().unwrap_or(&[ANY])
}

pub(crate) fn metadata(
    repository: &Repository,
    name: &str,
    version: &str,
) -> Answer<ModelMetadataResponse> {
    let served = repository.find(name, version)?;
    let versions = match version {
        "" => repository.listing(name)?.versions.keys().copied().collect(),
        _ => vec![served.version],
    };
    let tensor = |port: &ServedPort| TensorMetadata {
        name: port.name.clone(),
        datatype: datatype::name(port.dtype).unwrap_or_default().to_owned(),
        shape: dims(port).to_vec(),
    };
    Ok(ModelMetadataResponse {
        name: served.name.clone(),
        versions: versions.iter().map(u64::to_string).collect(),
        platform: PLATFORM.to_owned(),
        inputs: served.interface.inputs.iter().map(tensor).collect(),
        outputs: served.interface.outputs.iter().map(tensor).collect(),
    })
}

/// A model's configuration, completed from the model.
pub(crate) fn config(served: &ServedModel) -> ModelConfig {
    let interface = &served.interface;
    let mut config = served.config.clone().unwrap_or_default();
    config.name = served.name.clone();
    config.platform = PLATFORM.to_owned();
    config.backend = "tindra".to_owned();
    match served.model.network().max_batched_rows() {
        Ok(rows) => {
            // Clients cannot make an input that has no dims beside the batch.
            let has_dims = interface.inputs.iter().all(|port| dims(port).len() > 1);
            if served.config.is_none() && has_dims {
                config.max_batch_size = rows.min(NOMINAL_BATCH) as i32;
            }
            config.dynamic_batching.get_or_insert_default();
        }
        Err(_) if served.config.is_none() => config.dynamic_batching = None,
        Err(_) => {}
    }

    let batch_axes = usize::from(config.max_batch_size > 0);
    let own_dims = |port| dims(port).iter().skip(batch_axes).copied().collect();
    let declared_inputs = std::mem::take(&mut config.input);
    for port in &interface.inputs {
        let declared = declared_inputs.iter().find(|x| x.name == port.name);
        config.input.push(ModelInput {
            name: port.name.clone(),
            data_type: datatype::config_type(port.dtype).into(),
            dims: own_dims(port),
            ..declared.cloned().unwrap_or_default()
        });
    }
    let declared_outputs = std::mem::take(&mut config.output);
    for port in &interface.outputs {
        let declared = declared_outputs.iter().find(|x| x.name == port.name);
        config.output.push(ModelOutput {
            name: port.name.clone(),
            data_type: datatype::config_type(port.dtype).into(),
            dims: own_dims(port),
            ..declared.cloned().unwrap_or_default()
        });
    }
    config
}

/// Of all models if `name` is empty, and of all of a model's versions if `version` is.
pub(crate) fn statistics(
    repository: &Repository,
    name: &str,
    version: &str,
) -> Answer<ModelStatisticsResponse> {
    let models = match (name, version) {
        ("", _) => repository.serving(),
        (_, "") => {
            repository.find(name, "")?;
            repository
                .listing(name)?
                .versions
                .values()
                .cloned()
                .collect()
        }
        _ => vec![repository.find(name, version)?],
    };
    let models = ServedModel::with_tallies(models);
    let model_stats = models.iter().map(|(model, tally)| of_model(model, tally));
    Ok(ModelStatisticsResponse {
        model_stats: model_stats.collect(),
    })
}

fn of_model(served: &ServedModel, tally: &Tally) -> ModelStatistics {
    let duration = |count, time: Duration| {
        let ns = time.as_nanos().try_into().unwrap_or(u64::MAX);
        Some(StatisticDuration { count, ns })
    };
    let of_total = |total: Total| duration(total.count, total.time);

    let counts = served.statistics.counts();
    let succeeded = counts.outcomes[Outcome::Succeeded as usize];
    // `perf_analyzer` aborts unless every stage has the same count, even during a run.
    let stage = |time| duration(succeeded.count, time);
    let failures = Outcome::ALL.iter().filter(|x| x.0 != Outcome::Succeeded);
    let failures = failures.map(|&(outcome, _)| counts.outcomes[outcome as usize]);
    let failed = failures.clone().map(|total| total.count).sum();
    let since_1970 = counts
        .last_success
        .and_then(|x| x.duration_since(UNIX_EPOCH).ok());
    ModelStatistics {
        name: served.name.clone(),
        version: served.version.to_string(),
        last_inference: since_1970.map_or(0, |time| time.as_millis() as u64),
        inference_count: counts.rows,
        execution_count: tally.runs(),
        inference_stats: Some(InferStatistics {
            success: of_total(succeeded),
            fail: duration(failed, failures.map(|total| total.time).sum()),
            queue: stage(tally.waiting().sum()),
            compute_input: stage(counts.reading),
            compute_infer: stage(tally.running().sum()),
            compute_output: stage(counts.writing),
            // There is no cache, but `perf_analyzer` reads these without looking first.
            cache_hit: of_total(Total::default()),
            cache_miss: of_total(Total::default()),
        }),
    }
}

pub(crate) fn index(repository: &Repository, only_ready: bool) -> RepositoryIndexResponse {
    let mut models = Vec::new();
    for (name, listing) in repository.listings() {
        let mut list = |version: Option<u64>, state: &str| {
            let of_model = listing.problems.get(&None);
            let reason = of_model.or(listing.problems.get(&version));
            models.push(ModelIndex {
                name: name.clone(),
                version: version.map(|x| x.to_string()).unwrap_or_default(),
                state: state.to_owned(),
                reason: reason.cloned().unwrap_or_default(),
            });
        };
        for &version in listing.versions.keys() {
            list(Some(version), "READY");
        }
        if only_ready {
            continue;
        }
        for &version in listing.problems.keys() {
            let is_serving = match version {
                Some(number) => listing.versions.contains_key(&number),
                None => !listing.versions.is_empty(),
            };
            if !is_serving {
                list(version, "UNAVAILABLE");
            }
        }
        if listing.versions.is_empty() && listing.problems.is_empty() {
            list(None, "LOADING");
        }
    }
    RepositoryIndexResponse { models }
}
