//! The Open Inference Protocol and Triton's extensions, apart from how REST and gRPC spell them.

mod classification;
pub(crate) mod datatype;
pub(crate) mod describe;
pub(crate) mod infer;

use std::sync::Arc;

use axum::http::StatusCode;

use crate::failure::{Answer, Failure, require};
use crate::shared::{Shared, offload};

/// What a client asks of the repository.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Control {
    Load,
    Unload,
}

/// Fails unless clients may load and unload.
pub(crate) fn check_control(shared: &Shared) -> Answer<()> {
    if shared.allows_loading {
        return Ok(());
    }
    let problem = "this server does not let clients load or unload; see --allow-loading";
    Err(Failure::new(StatusCode::FORBIDDEN, problem))
}

/// Loads or unloads a model. `parameters` are the names of the request's.
pub(crate) async fn control(
    shared: &Arc<Shared>,
    control: Control,
    name: String,
    parameters: Vec<String>,
) -> Answer<()> {
    check_control(shared)?;
    for parameter in parameters {
        // Nothing depends on a model here, so there is nothing more to unload.
        require!(
            parameter == "unload_dependents",
            "the parameter {parameter:?} is not supported: a model and its configuration come only \
             from the repository"
        );
    }
    let shared = shared.clone();
    offload(true, move || match control {
        Control::Load => shared.repository.load(&name),
        Control::Unload => shared.repository.unload(&name),
    })
    .await
}
