//! `/infer`: a body of JSON, which tensors may follow as bytes.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tindra::Tensor;

use super::bounded::Bounded;
use super::{Named, QUICK_JSON, Server, json_bytes, malformed, numbers, without_mark};
use crate::failure::{Answer, Failure, require};
use crate::net::{Arrival, body};
use crate::oip::datatype::{self, Declaration};
use crate::oip::infer::{
    self, Content, Finished, InferRequest, SEQUENCES, SHARED_MEMORY, WantedOutput,
};
use crate::repository::ServedModel;
use crate::repository::interface::ANY;
use crate::shared::{Shared, offload};
use crate::statistics::Record;

/// Gives the length of the JSON, if bytes follow it.
const JSON_LENGTH: &str = "inference-header-content-length";
/// Copying this many bytes takes about 0.2 ms.
const QUICK_BINARY: usize = 1 << 20;

#[derive(Deserialize)]
struct JsonRequest<'a> {
    id: Option<String>,
    parameters: Option<RequestParameters<'a>>,
    #[serde(borrow)]
    inputs: Bounded<JsonInput<'a>>,
    outputs: Option<Bounded<JsonOutput>>,
}

#[derive(Default, Deserialize)]
struct RequestParameters<'a> {
    priority: Option<u64>,
    timeout: Option<u64>,
    binary_data_output: Option<bool>,
    #[serde(borrow)]
    sequence_id: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct JsonInput<'a> {
    name: String,
    shape: Bounded<i64>,
    datatype: String,
    parameters: Option<TensorParameters>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct JsonOutput {
    name: String,
    parameters: Option<TensorParameters>,
}

#[derive(Default, Deserialize)]
struct TensorParameters {
    binary_data_size: Option<usize>,
    binary_data: Option<bool>,
    classification: Option<usize>,
    shared_memory_region: Option<String>,
}

pub(super) async fn infer(
    State(shared): Server,
    Extension(arrival): Extension<Arrival>,
    Named { name, version }: Named,
    request: Request,
) -> Answer<Response> {
    let served = shared.repository.find(&name, &version)?;
    let mut record = served.statistics.begin(arrival.time);
    let answer = answer(&shared, served, request, &arrival, &mut record).await;
    record.finish(answer)
}

async fn answer(
    shared: &Shared,
    served: Arc<ServedModel>,
    request: Request,
    arrival: &Arrival,
    record: &mut Record,
) -> Answer<Response> {
    let json_length = json_length(request.headers())?;
    let body = body::read(shared, request, &arrival.charge).await?;
    let is_long = json_length.unwrap_or(body.len()) > QUICK_JSON || body.len() > QUICK_BINARY;
    let request = offload(is_long, {
        let served = served.clone();
        let arrival = arrival.clone();
        move || match json_length {
            Some(0) => read_bare(&served, &body, &arrival),
            _ => read(&body, json_length, &arrival),
        }
    })
    .await?;

    let finished = infer::run(&served, request, arrival, record).await?;
    offload(finished.is_long_to_write(), move || {
        write(&served, finished)
    })
    .await
}

fn json_length(headers: &HeaderMap) -> Answer<Option<usize>> {
    let parse = |value: &HeaderValue| {
        let length = value.to_str().ok().and_then(|x| x.trim().parse().ok());
        let problem = || format!("the header {JSON_LENGTH} is {value:?}, not a length");
        length.ok_or_else(|| Failure::invalid(problem()))
    };
    headers.get(JSON_LENGTH).map(parse).transpose()
}

pub(super) fn read(
    body: &[u8],
    json_length: Option<usize>,
    arrival: &Arrival,
) -> Answer<InferRequest> {
    let json_length = json_length.unwrap_or(body.len());
    let Some((json, binary)) = body.split_at_checked(json_length) else {
        return Err(Failure::invalid(format_args!(
            "the header {JSON_LENGTH} is {json_length}, but the body has {} bytes",
            body.len()
        )));
    };
    let json = without_mark(json);
    let error = match serde_json::from_slice(json) {
        Ok(request) => return convert(request, binary, arrival),
        Err(error) => error,
    };
    // Numbers that are not finite are rare, so they are only sought now.
    let quoted = numbers::quote_not_finite(json).ok_or_else(|| malformed(error))?;
    let request = serde_json::from_slice(&quoted).map_err(malformed)?;
    convert(request, binary, arrival)
}

fn convert(request: JsonRequest<'_>, mut binary: &[u8], arrival: &Arrival) -> Answer<InferRequest> {
    let parameters = request.parameters.unwrap_or_default();
    let sequence = parameters.sequence_id.map_or("0", RawValue::get);
    require!(["0", "\"\""].contains(&sequence), "{SEQUENCES}");

    let mut inputs = Vec::with_capacity(request.inputs.0.len());
    for input in request.inputs.0 {
        let tensor = read_input(&input, &mut binary, arrival);
        let tensor =
            tensor.map_err(|failure| failure.at(format_args!("input {:?}", input.name)))?;
        inputs.push((input.name, tensor));
    }
    require!(
        binary.is_empty(),
        "{} bytes follow the last input that has a binary_data_size",
        binary.len()
    );

    let wants_binary = parameters.binary_data_output.unwrap_or(false);
    let mut outputs = Vec::new();
    for JsonOutput { name, parameters } in request.outputs.into_iter().flat_map(|list| list.0) {
        let parameters = parameters.unwrap_or_default();
        require!(parameters.shared_memory_region.is_none(), "{SHARED_MEMORY}");
        outputs.push(WantedOutput {
            name,
            classes: parameters.classification.unwrap_or(0),
            is_binary: parameters.binary_data.unwrap_or(wants_binary),
        });
    }
    Ok(InferRequest {
        id: request.id.unwrap_or_default(),
        schedule: arrival
            .schedule
            .with(parameters.priority, parameters.timeout),
        inputs,
        outputs,
        wants_binary,
    })
}

/// Reads an input from its `data`, or else from the start of `binary`.
fn read_input(input: &JsonInput<'_>, binary: &mut &[u8], arrival: &Arrival) -> Answer<Tensor> {
    let declared = Declaration::new(&input.datatype, &input.shape.0)?;
    let parameters = input.parameters.as_ref();
    let is_shared = parameters.is_some_and(|x| x.shared_memory_region.is_some());
    require!(!is_shared, "{SHARED_MEMORY}");
    match (input.data, parameters.and_then(|x| x.binary_data_size)) {
        (Some(data), None) => numbers::read(data.get(), &declared, &arrival.charge),
        (None, Some(size)) => {
            let left = binary.len();
            let bytes = binary.split_off(..size).ok_or_else(|| {
                Failure::invalid(format_args!(
                    "its binary_data_size is {size}, but {left} bytes are left"
                ))
            })?;
            Ok(Tensor::from_bytes(declared.dtype, &declared.shape, bytes)?)
        }
        _ => Err(Failure::invalid(
            "it needs either data or a binary_data_size",
        )),
    }
}

/// A body that is only the bytes of the model's one input.
fn read_bare(served: &ServedModel, body: &[u8], arrival: &Arrival) -> Answer<InferRequest> {
    let [port] = &served.interface.inputs[..] else {
        return Err(Failure::invalid(
            "a body without JSON needs a model with one input",
        ));
    };
    let mut dims = port.dims.clone().unwrap_or_else(|| vec![ANY]);
    let open_sizes = |dims: &[i64]| dims.iter().filter(|&&dim| dim == ANY).count();
    // As in Triton, it is then one row.
    if open_sizes(&dims) > 1 && dims[0] == ANY {
        dims[0] = 1;
    }
    require!(
        open_sizes(&dims) <= 1,
        "a body without JSON cannot tell the shape {dims:?}"
    );

    let datatype = datatype::name(port.dtype).unwrap_or_default();
    let unit = Declaration::new(datatype, &Vec::from_iter(dims.iter().map(|dim| dim.abs())))?;
    let size = |&dim: &i64| usize::try_from(dim).unwrap_or(body.len() / unit.bytes.max(1));
    let shape: Vec<usize> = dims.iter().map(size).collect();
    Ok(InferRequest {
        id: String::new(),
        schedule: arrival.schedule,
        inputs: vec![(
            port.name.clone(),
            Tensor::from_bytes(port.dtype, &shape, body)?,
        )],
        outputs: Vec::new(),
        wants_binary: true,
    })
}

/// Appends `prefix` as it is, and then `value` as JSON.
fn append(out: &mut Vec<u8>, prefix: &str, value: &impl Serialize) -> Answer<()> {
    out.extend(prefix.as_bytes());
    serde_json::to_writer(out, value).map_err(Failure::internal)
}

/// It is put together by hand, since a JSON library would not write `NaN`.
fn write(served: &ServedModel, mut finished: Finished) -> Answer<Response> {
    let mut body = Vec::with_capacity(512);
    append(&mut body, r#"{"model_name":"#, &served.name)?;
    append(
        &mut body,
        r#","model_version":"#,
        &served.version.to_string(),
    )?;
    append(&mut body, r#","id":"#, &finished.id)?;
    body.extend(br#","outputs":["#);

    let mut binary = Vec::new();
    for (position, output) in finished.take_outputs(served)?.into_iter().enumerate() {
        if position > 0 {
            body.push(b',');
        }
        append(&mut body, r#"{"name":"#, &output.name)?;
        append(&mut body, r#","datatype":"#, &output.content.datatype())?;
        append(&mut body, r#","shape":"#, &output.shape)?;
        match output.content {
            content if output.is_binary => {
                let bytes = content.into_bytes();
                append(
                    &mut body,
                    r#","parameters":{"binary_data_size":"#,
                    &bytes.len(),
                )?;
                body.push(b'}');
                binary.push(bytes);
            }
            Content::Texts(texts) => append(&mut body, r#","data":"#, &texts)?,
            Content::Numbers(tensor) => {
                body.extend(br#","data":"#);
                numbers::write(&tensor, &mut body)?;
            }
        }
        body.push(b'}');
    }
    body.extend(b"]}");

    let json_length = body.len();
    for bytes in &binary {
        body.extend_from_slice(bytes);
    }
    let mut response = json_bytes(body);
    if !binary.is_empty() {
        let headers = response.headers_mut();
        headers.insert(JSON_LENGTH, json_length.into());
        let content_type = HeaderValue::from_static("application/octet-stream");
        headers.insert(header::CONTENT_TYPE, content_type);
    }
    Ok(response)
}
