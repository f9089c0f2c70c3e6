//! `ModelInfer`: from its request to the host's, and back.

use std::collections::BTreeMap;
use std::sync::Arc;

use prost::Message;
use tindra::ir::Element;
use tindra::{DType, Tensor};

use crate::failure::{Answer, Failure, require};
use crate::net::Arrival;
use crate::oip::datatype::Declaration;
use crate::oip::infer::{self, Finished, InferRequest, SEQUENCES, SHARED_MEMORY, WantedOutput};
use crate::proto::infer_parameter::Choice;
use crate::proto::{InferParameter, InferTensor, ModelInferRequest, ModelInferResponse};
use crate::repository::ServedModel;
use crate::repository::interface::signed;
use crate::shared::{Shared, offload};
use crate::statistics::Record;

/// Copying this many bytes takes about 0.2 ms.
const QUICK_BYTES: usize = 1 << 20;

type Parameters = BTreeMap<String, InferParameter>;

pub(super) async fn infer(
    shared: &Shared,
    request: ModelInferRequest,
    arrival: &Arrival,
) -> Answer<ModelInferResponse> {
    let repository = &shared.repository;
    let served = repository.find(&request.model_name, &request.model_version)?;
    let mut record = served.statistics.begin(arrival.time);
    let answer = answer(served, request, arrival, &mut record).await;
    record.finish(answer)
}

async fn answer(
    served: Arc<ServedModel>,
    request: ModelInferRequest,
    arrival: &Arrival,
    record: &mut Record,
) -> Answer<ModelInferResponse> {
    let request = offload(request.encoded_len() > QUICK_BYTES, {
        let arrival = arrival.clone();
        move || read(request, &arrival)
    })
    .await?;
    let finished = infer::run(&served, request, arrival, record).await?;
    offload(finished.is_long_to_write(), move || {
        write(&served, finished)
    })
    .await
}

/// Clients differ in which kind of integer they send.
fn number(parameters: &Parameters, name: &str) -> Answer<Option<u64>> {
    match parameters.get(name).and_then(|x| x.choice.as_ref()) {
        None => Ok(None),
        Some(&Choice::Uint64Param(number)) => Ok(Some(number)),
        Some(&Choice::Int64Param(number)) if number >= 0 => Ok(Some(number as u64)),
        Some(_) => Err(Failure::invalid(format_args!(
            "the parameter {name} must be a whole number that is not negative"
        ))),
    }
}

fn refuse_shared_memory(parameters: &Parameters) -> Answer<()> {
    let is_shared = parameters.contains_key("shared_memory_region");
    require!(!is_shared, "{SHARED_MEMORY}");
    Ok(())
}

pub(crate) fn read(request: ModelInferRequest, arrival: &Arrival) -> Answer<InferRequest> {
    let parameters = &request.parameters;
    let is_stateless = matches!(number(parameters, "sequence_id"), Ok(None | Some(0)));
    require!(is_stateless, "{SEQUENCES}");
    let level = number(parameters, "priority")?;
    let schedule = arrival.schedule.with(level, number(parameters, "timeout")?);

    let raw = request.raw_input_contents;
    require!(
        raw.is_empty() || raw.len() == request.inputs.len(),
        "there are {} raw_input_contents for {} inputs",
        raw.len(),
        request.inputs.len()
    );
    // Only now is it known how large the tensors are, since the message may have been compressed.
    arrival.charge.clear();
    let mut inputs = Vec::with_capacity(request.inputs.len());
    for (position, input) in request.inputs.into_iter().enumerate() {
        let name = input.name.clone();
        let tensor = read_input(input, raw.get(position).map(|bytes| &bytes[..]));
        let tensor = tensor.map_err(|failure| failure.at(format_args!("input {name:?}")))?;
        arrival.charge.add(tensor.bytes().len())?;
        inputs.push((name, tensor));
    }

    let mut outputs = Vec::new();
    for output in request.outputs {
        refuse_shared_memory(&output.parameters)?;
        let classes = number(&output.parameters, "classification")?.unwrap_or(0);
        outputs.push(WantedOutput {
            name: output.name,
            classes: classes.try_into().unwrap_or(usize::MAX),
            is_binary: true,
        });
    }
    arrival
        .charge
        .add(request.id.len() + crate::net::REQUEST_OVERHEAD)?;
    Ok(InferRequest {
        id: request.id,
        schedule,
        inputs,
        outputs,
        wants_binary: true,
    })
}

fn read_input(input: InferTensor, raw: Option<&[u8]>) -> Answer<Tensor> {
    refuse_shared_memory(&input.parameters)?;
    let Declaration { dtype, shape, .. } = Declaration::new(&input.datatype, &input.shape)?;
    let contents = input.contents.unwrap_or_default();
    if let Some(raw) = raw {
        let is_alone = contents.encoded_len() == 0;
        require!(is_alone, "it has both contents and raw_input_contents");
        return Ok(Tensor::from_bytes(dtype, &shape, raw)?);
    }
    match dtype {
        DType::Bool => narrowed::<_, bool>(&shape, contents.bool_contents),
        DType::I8 => narrowed::<_, i8>(&shape, contents.int_contents),
        DType::I16 => narrowed::<_, i16>(&shape, contents.int_contents),
        DType::I32 => narrowed::<_, i32>(&shape, contents.int_contents),
        DType::I64 => narrowed::<_, i64>(&shape, contents.int64_contents),
        DType::U8 => narrowed::<_, u8>(&shape, contents.uint_contents),
        DType::U16 => narrowed::<_, u16>(&shape, contents.uint_contents),
        DType::U32 => narrowed::<_, u32>(&shape, contents.uint_contents),
        DType::U64 => narrowed::<_, u64>(&shape, contents.uint64_contents),
        DType::F32 => narrowed::<_, f32>(&shape, contents.fp32_contents),
        DType::String => {
            let texts = contents
                .bytes_contents
                .iter()
                .map(|bytes| str::from_utf8(bytes));
            let texts: Result<Vec<&str>, _> = texts.collect();
            let texts = texts.map_err(|_| Failure::invalid("a string is not UTF-8"))?;
            Ok(Tensor::from_strings(&shape, texts)?)
        }
        DType::F64 => narrowed::<_, f64>(&shape, contents.fp64_contents),
        _ => Err(Failure::invalid(
            "16-bit floats must be in raw_input_contents",
        )),
    }
}

fn narrowed<Wide, T: Element + TryFrom<Wide>>(shape: &[usize], wide: Vec<Wide>) -> Answer<Tensor> {
    let elements: Result<Vec<T>, _> = wide.into_iter().map(T::try_from).collect();
    let out_of_range = |_| Failure::invalid("an element is out of its datatype's range");
    Ok(Tensor::from_vec(shape, elements.map_err(out_of_range)?)?)
}

/// The outputs are always raw, since `tritonclient` reads no others.
fn write(served: &ServedModel, mut finished: Finished) -> Answer<ModelInferResponse> {
    let outputs = finished.take_outputs(served)?;
    let mut response = ModelInferResponse {
        model_name: served.name.clone(),
        model_version: served.version.to_string(),
        id: finished.id,
        ..Default::default()
    };
    for output in outputs {
        response.outputs.push(InferTensor {
            name: output.name,
            datatype: output.content.datatype().to_owned(),
            shape: signed(&output.shape),
            ..Default::default()
        });
        response
            .raw_output_contents
            .push(output.content.into_bytes());
    }
    Ok(response)
}
