//! The services over gRPC.

pub(crate) mod codec;
pub(crate) mod infer;

use std::sync::Arc;
use std::time::Instant;

use futures_util::stream::{BoxStream, StreamExt};
use tonic::codec::CompressionEncoding;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};
use tonic_health::ServingStatus;

use crate::net::Arrival;
use crate::net::budget::Charge;
use crate::oip::{self, Control, describe};
use crate::proto::grpc_inference_service_server::{
    GrpcInferenceService, GrpcInferenceServiceServer, SERVICE_NAME,
};
use crate::proto::infer_parameter::Choice;
use crate::proto::{
    Empty, InferParameter, ModelConfigResponse, ModelInferRequest, ModelInferResponse,
    ModelMetadataResponse, ModelRequest, ModelStatisticsResponse, ModelStreamInferResponse,
    ReadyResponse, RepositoryIndexRequest, RepositoryIndexResponse, RepositoryModelRequest,
    ServerLiveResponse, ServerMetadataResponse,
};
use crate::shared::{Phase, Shared};

/// How many requests of one stream are under way at once. Their answers keep their order.
const MOST_UNDER_WAY: usize = 64;

/// A probe's message is empty, but compression may wrap it.
const LARGEST_PROBE: usize = 1024;

type Reply<T> = Result<Response<T>, Status>;

pub(crate) async fn router(shared: &Arc<Shared>) -> axum::Router {
    let taking = |most_bytes| {
        GrpcInferenceServiceServer::new(Inference(shared.clone()))
            .max_decoding_message_size(most_bytes)
            .accept_compressed(CompressionEncoding::Gzip)
            .accept_compressed(CompressionEncoding::Deflate)
    };

    let (mut reporter, health) = tonic_health::server::health_reporter();
    let services = ["", SERVICE_NAME];
    for service in services {
        reporter
            .set_service_status(service, ServingStatus::Serving)
            .await;
    }
    let leaving = shared.reached(Phase::Leaving);
    let draining = shared.reached(Phase::Draining);
    tokio::spawn(async move {
        leaving.await;
        for service in services {
            reporter
                .set_service_status(service, ServingStatus::NotServing)
                .await;
        }
        // This ends the streams that watch health, which would hold up the drain.
        draining.await;
        for service in services {
            reporter.clear_service_status(service).await;
        }
    });
    let routes = Routes::new(taking(shared.limits.body_bytes)).add_service(health);
    // These need no token, so nobody may have them inflate a large message.
    let probe = |name| format!("/{SERVICE_NAME}/{name}");
    routes
        .into_axum_router()
        .route_service(&probe("ServerLive"), taking(LARGEST_PROBE))
        .route_service(&probe("ServerReady"), taking(LARGEST_PROBE))
        .with_state(())
}

struct Inference(Arc<Shared>);

fn arrival<T>(request: &Request<T>) -> Result<Arrival, Status> {
    let arrival = request.extensions().get::<Arrival>().cloned();
    arrival.ok_or_else(|| Status::internal("the request has no time of arrival"))
}

impl Inference {
    async fn control(&self, control: Control, request: RepositoryModelRequest) -> Reply<Empty> {
        let parameters = request.parameters.into_keys().collect();
        oip::control(&self.0, control, request.model_name, parameters).await?;
        Ok(Empty {}.into())
    }
}

/// Answers one request of a stream. Its failure goes into the answer, and the stream goes on. The
/// charge covers the answer while it waits its turn.
fn answer_in_stream(
    shared: &Arc<Shared>,
    stream: &Arrival,
    request: Result<ModelInferRequest, Status>,
) -> impl Future<Output = Result<(ModelStreamInferResponse, Arc<Charge>), Status>> + use<> {
    // The bytes that have arrived are now this request's.
    stream.charge.clear();
    let arrival = Arrival {
        time: Instant::now(),
        schedule: stream.schedule,
        charge: Arc::new(shared.budget.open()),
    };
    let shared = shared.clone();
    async move {
        let request = request?;
        let unanswered = ModelInferResponse {
            model_name: request.model_name.clone(),
            id: request.id.clone(),
            ..Default::default()
        };
        let (error_message, mut response) = match infer::infer(&shared, request, &arrival).await {
            Ok(response) => (String::new(), response),
            Err(failure) => (failure.message, unanswered),
        };
        // Clients that could get several answers to a request wait for this mark.
        let choice = Some(Choice::BoolParam(true));
        response
            .parameters
            .insert("triton_final_response".into(), InferParameter { choice });
        let answer = ModelStreamInferResponse {
            error_message,
            infer_response: Some(response),
        };
        Ok((answer, arrival.charge))
    }
}

#[tonic::async_trait]
impl GrpcInferenceService for Inference {
    async fn server_live(&self, _: Request<Empty>) -> Reply<ServerLiveResponse> {
        Ok(ServerLiveResponse { live: true }.into())
    }

    async fn server_ready(&self, _: Request<Empty>) -> Reply<ReadyResponse> {
        let ready = self.0.is_ready();
        Ok(ReadyResponse { ready }.into())
    }

    async fn server_metadata(&self, _: Request<Empty>) -> Reply<ServerMetadataResponse> {
        Ok(describe::server().into())
    }

    async fn model_ready(&self, request: Request<ModelRequest>) -> Reply<ReadyResponse> {
        let ModelRequest { name, version } = request.get_ref();
        let ready = self.0.repository.check_ready(name, version).is_ok();
        Ok(ReadyResponse { ready }.into())
    }

    async fn model_metadata(&self, request: Request<ModelRequest>) -> Reply<ModelMetadataResponse> {
        let ModelRequest { name, version } = request.get_ref();
        Ok(describe::metadata(&self.0.repository, name, version)?.into())
    }

    async fn model_infer(&self, request: Request<ModelInferRequest>) -> Reply<ModelInferResponse> {
        let arrival = arrival(&request)?;
        Ok(infer::infer(&self.0, request.into_inner(), &arrival)
            .await?
            .into())
    }

    type ModelStreamInferStream = BoxStream<'static, Result<ModelStreamInferResponse, Status>>;

    async fn model_stream_infer(
        &self,
        request: Request<Streaming<ModelInferRequest>>,
    ) -> Reply<Self::ModelStreamInferStream> {
        let stream = arrival(&request)?;
        let shared = self.0.clone();
        let requests = request
            .into_inner()
            .take_until(shared.reached(Phase::Draining));
        let answers = requests.map(move |request| answer_in_stream(&shared, &stream, request));
        // A client must hear that requests which it has sent since will not be answered.
        let shared = self.0.clone();
        let farewell = futures_util::stream::once(async move { shared.is_leaving() });
        let farewell = farewell.filter_map(async |is_leaving| {
            is_leaving.then(|| Err(Status::unavailable("the server is shutting down")))
        });
        Ok(answers
            .buffered(MOST_UNDER_WAY)
            .map(|answer| answer.map(|(answer, _charge)| answer))
            .chain(farewell)
            .boxed()
            .into())
    }

    async fn model_config(&self, request: Request<ModelRequest>) -> Reply<ModelConfigResponse> {
        let ModelRequest { name, version } = request.get_ref();
        let served = self.0.repository.find(name, version)?;
        let config = Some(describe::config(&served));
        Ok(ModelConfigResponse { config }.into())
    }

    async fn model_statistics(
        &self,
        request: Request<ModelRequest>,
    ) -> Reply<ModelStatisticsResponse> {
        let ModelRequest { name, version } = request.get_ref();
        Ok(describe::statistics(&self.0.repository, name, version)?.into())
    }

    async fn repository_index(
        &self,
        request: Request<RepositoryIndexRequest>,
    ) -> Reply<RepositoryIndexResponse> {
        Ok(describe::index(&self.0.repository, request.get_ref().ready).into())
    }

    async fn repository_model_load(
        &self,
        request: Request<RepositoryModelRequest>,
    ) -> Reply<Empty> {
        self.control(Control::Load, request.into_inner()).await
    }

    async fn repository_model_unload(
        &self,
        request: Request<RepositoryModelRequest>,
    ) -> Reply<Empty> {
        self.control(Control::Unload, request.into_inner()).await
    }
}
