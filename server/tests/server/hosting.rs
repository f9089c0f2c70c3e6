//! Priorities, deadlines, overload and draining, on a device whose runs wait at a gate.

use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use tindra::runtime::LocalDevice;
use tindra::{Host, Interpreter, Model};
use tindra_server::{ModelSettings, Server, ServerBuilder};
use tindra_testsuite::devices::Rigged;

use crate::{doubling, eventually, eventually_measures, get, one_row, receive, send};

struct Gated {
    server: Server,
    device: Arc<Rigged>,
    _folder: TempDir,
}

impl Gated {
    fn new(change: impl FnOnce(ServerBuilder) -> ServerBuilder) -> Self {
        let local = LocalDevice::new("local", Arc::new(Interpreter::new()));
        let device = Arc::new(Rigged::new(Arc::new(local)));
        let host = Host::builder().threads(1).devices([device.clone() as _]);
        let loader = Model::builder().host(&host.build().unwrap());
        let (server, _folder) = doubling(|builder| change(builder.loader(loader)));
        device.runs().close();
        Self {
            server,
            device,
            _folder,
        }
    }

    fn send(&self, x: f32, parameters: Value) -> TcpStream {
        let mut body = one_row(x);
        body["parameters"] = parameters;
        let route = "POST /v2/models/m/infer";
        send(&self.server, route, "", body.to_string().as_bytes())
    }

    fn has(&self, running: usize, queued: usize) {
        eventually(|| self.device.runs().held() == running);
        let line = format!("tindra_queued{{model=\"m\",version=\"1\"}} {queued}");
        eventually_measures(&self.server, &line);
    }
}

fn first_number(stream: TcpStream) -> Value {
    receive(stream).json()["outputs"][0]["data"][0].take()
}

#[test]
fn overload_refuses_bulk_at_once_but_not_what_is_more_urgent() {
    let gated = Gated::new(|builder| builder.max_queue(3));
    let first = gated.send(1.0, json!({}));
    gated.has(1, 0);
    let queued = [2.0, 3.0].map(|x| gated.send(x, json!({})));
    gated.has(1, 2);
    let refusal = receive(gated.send(0.0, json!({"priority": 5})));
    refusal.refuses(429, "3 requests ahead");
    assert!(refusal.headers.contains("retry-after"));
    let urgent = gated.send(4.0, json!({"priority": 1}));
    gated.has(2, 2);

    gated.device.runs().open();
    assert_eq!([first, urgent].map(first_number), [2.0, 8.0]);
    assert_eq!(queued.map(first_number), [4.0, 6.0]);
    let statistics = get(&gated.server, "/v2/models/m/stats").json()["model_stats"][0].take();
    assert_eq!(statistics["inference_count"], 4);
    assert_eq!(statistics["execution_count"], 3);
    let stages = &statistics["inference_stats"];
    assert_eq!(stages["fail"]["count"], 1);
    for stage in ["queue", "compute_input", "compute_infer", "compute_output"] {
        assert_eq!(stages[stage]["count"], stages["success"]["count"]);
    }
}

#[test]
fn a_model_has_a_default_priority() {
    let patient = ModelSettings::new().with_priority_level(9);
    let gated = Gated::new(|builder| builder.settings_for("m", patient));
    let _usual = gated.send(1.0, json!({}));
    gated.has(1, 0);
    let _overtaking = gated.send(1.0, json!({"priority": 8}));
    gated.has(2, 0);
    gated.device.runs().open();
}

#[test]
fn a_deadline_and_a_disconnect_each_stop_a_run() {
    let gated = Gated::new(|builder| builder);
    let abandoned = gated.send(1.0, json!({}));
    gated.has(1, 0);
    drop(abandoned);
    let cancelled = r#"tindra_requests_total{model="m",version="1",outcome="cancelled"} 1"#;
    eventually_measures(&gated.server, cancelled);

    let late = receive(gated.send(1.0, json!({"priority": 1, "timeout": 300_000})));
    late.refuses(504, "deadline");
    assert!(late.headers.contains("x-should-retry: false"));
    let held = gated.device.runs().held();
    gated.device.runs().open();
    eventually(|| gated.device.stopped_runs() == held);
}

#[test]
fn draining_fails_readiness_and_finishes_open_requests() {
    let gated = Gated::new(|builder| builder.drain_delay(Duration::from_secs(3600)));
    gated.server.drain();
    let readiness = get(&gated.server, "/v2/health/ready");
    assert_eq!(
        (readiness.status, readiness.json()),
        (503, json!({"ready": false}))
    );
    assert!(readiness.headers.contains("connection: close"));
    assert_eq!(get(&gated.server, "/v2/health/live").status, 200);
    let open = gated.send(1.0, json!({}));
    gated.has(1, 0);

    let Gated { server, device, .. } = gated;
    let address = server.address();
    let stopping = std::thread::spawn(|| server.shut_down());
    eventually(|| TcpStream::connect(address).is_err());
    device.runs().open();
    assert_eq!(first_number(open), 2.0);
    stopping.join().unwrap();
}
