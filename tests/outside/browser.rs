//! The page and a report in Chromium, and the metrics in Prometheus's own parser. All is inside a
//! network namespace. Screenshots are left in `target/outside/screenshots`.

use serde_json::{Value, json};

use crate::support::namespace::Namespace;
use crate::support::ring::{SCENES, end_ring};
use crate::support::{Cluster, Running, Scratch, wait_until};
use crate::{installed, python};

const DRIVER: &str = "http://127.0.0.1:9515";
const HOSTILE: &str = "<img src=x onerror=alert(1)>\"\\";

struct Browser<'a> {
    host: &'a Namespace<'a>,
    session: String,
    _driver: Running,
}

impl<'a> Browser<'a> {
    fn start(host: &'a Namespace<'a>) -> Self {
        let mut browser = Self {
            host,
            session: String::new(),
            _driver: host.start("exec chromedriver --port=9515"),
        };
        wait_until("the driver answers", || host.succeeds(&format!("curl -sf {DRIVER}/status")));
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync --window-size=1200,1400";
        // In a namespace it is root, and as that it does not start with its sandbox.
        let flags = Vec::from_iter(
            flags.split(' ').chain((host.run("id -u") == "0\n").then_some("--no-sandbox")),
        );
        let wishes =
            json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": flags}}}});
        browser.session =
            format!("/{}", browser.call("POST", "", wishes)["sessionId"].as_str().unwrap());
        browser
    }

    fn call(&self, method: &str, path: &str, body: Value) -> Value {
        self.host.scratch.write("request", body.to_string());
        let body = if method == "POST" { "--json @request" } else { "" };
        let text = self
            .host
            .run(&format!("curl -s -X {method} {body} {DRIVER}/session{}{path}", self.session));
        let value = serde_json::from_str::<Value>(&text).unwrap()["value"].take();
        assert!(value["error"].is_null(), "{value}");
        value
    }

    fn open(&self, url: &str) {
        self.call("POST", "/url", json!({"url": url}));
    }

    fn evaluate(&self, expression: &str) -> Value {
        self.call(
            "POST",
            "/execute/sync",
            json!({"script": format!("return {expression}"), "args": []}),
        )
    }

    fn count(&self, selector: &str) -> u64 {
        self.evaluate(&format!("document.querySelectorAll({selector:?}).length")).as_u64().unwrap()
    }

    fn text(&self, selector: &str) -> String {
        self.evaluate(&format!("document.querySelector({selector:?})?.textContent ?? ''"))
            .as_str()
            .unwrap()
            .into()
    }

    fn photograph(&self, name: &str) {
        self.host
            .scratch
            .write("shot", self.call("GET", "/screenshot", Value::Null).as_str().unwrap());
        let directory = installed("screenshots");
        self.host
            .run(&format!("mkdir -p '{directory}' && base64 -d shot > '{directory}/{name}.png'"));
    }
}

impl Drop for Browser<'_> {
    fn drop(&mut self) {
        self.host.succeeds(&format!("curl -s -X DELETE {DRIVER}/session{}", self.session));
    }
}

#[test]
fn the_page_follows_a_job_through_its_faults_and_keeps_its_text_as_text() {
    let scratch = Scratch::with_program(SCENES);
    let host = Namespace::new(&scratch, "--net", None);
    host.run("ip link set lo up && ip address add 192.0.2.1/32 dev lo");
    let cluster = Cluster::within(
        &host,
        "--executors 3 --slots 2 --channel-memories 3 --page 192.0.2.1:7080",
    );
    let browser = Browser::start(&host);
    browser.open("http://192.0.2.1:7080/");
    assert!(browser.text("body").contains("needs the token"));
    browser.open(cluster.run("page").output().trim());
    assert_eq!(
        (browser.count("#ring circle"), browser.evaluate("location.search")),
        (3, json!(""))
    );

    let job = cluster.submit(
        "-n 4 --checkpoint-every 1s --savepoint-every 3s -J",
        &[HOSTILE, "./scenes", "ring"],
    );
    cluster.submit("--array 0-9 sh -c", &["[ $CMDE_TASK_ID -lt 6 ] || exec sleep 1000"]);
    wait_until("it shows the job", || {
        browser.text("#queue").contains("6/10") && browser.count("#ring .mirror") > 0
    });
    assert!(browser.text("#queue").contains(HOSTILE) && browser.count("img") == 0);
    browser.photograph("cluster");
    cluster.run("cancel 2").output();

    browser.open("http://192.0.2.1:7080/jobs/1");
    browser.evaluate("window.hasStayed = true");
    job.await_images(1, 2);
    cluster.run("chaos kill:rank=1@500ms,kill:executor@2s/of=3").output();
    wait_until("it shows the deaths", || browser.count("#timeline .death") == 3);
    job.await_images(3, 2);
    wait_until("it shows every phase", || {
        browser.count(r#"#timeline :is(.computing, .replaying, .restoring, .images)[d^="M"]"#) == 4
    });
    assert_eq!(
        (browser.evaluate("window.hasStayed"), browser.count("#timeline .rank")),
        (json!(true), 4)
    );
    assert!(browser.text("h1").contains(HOSTILE) && browser.text("#output").contains("step "));
    assert_eq!(browser.evaluate("performance.getEntriesByType('resource').filter(one => !one.name.startsWith(origin)).length"), 0);
    browser.photograph("job");

    let token = cluster.run("page --token").output();
    host.run(&format!(
        "curl -sf -o metrics -H 'Authorization: Bearer {}' http://192.0.2.1:7080/metrics",
        token.trim()
    ));
    let parse = "import json; from prometheus_client.parser import text_string_to_metric_families as parse
print(json.dumps({s.name: [s.labels, float(s.value)] for f in parse(open('metrics').read()) for s in f.samples}))";
    let samples: Value = serde_json::from_str(
        &Running::start(&mut scratch.command(python(), &["-c", parse])).end().output(),
    )
    .unwrap();
    assert_eq!(
        (&samples["cmde_job_info"][0]["name"], &samples["cmde_job_restarts_total"][1]),
        (&json!(HOSTILE), &json!(3.0))
    );

    end_ring(&job);
    for name in ["report.html", "report.svg"] {
        cluster.run(&format!("report 1 --output {name}")).output();
    }
    cluster.run("local stop cluster").output();
    wait_until("it says that it is stale", || browser.text("#link").contains("away"));
    for name in ["report.html", "report.svg"] {
        browser.open(&format!("file://{}", scratch.path(name).display()));
        assert_eq!((browser.count(".death"), browser.count("img, parsererror")), (3, 0));
        browser.photograph(name);
    }
}

#[test]
fn a_thousand_ranks_make_a_small_page_on_which_each_can_be_found() {
    let scratch = Scratch::new();
    let host = Namespace::new(&scratch, "--net", None);
    host.run("ip link set lo up");
    let cluster =
        Cluster::within(&host, "--executors 4 --slots 250 --timeout 1m --page 127.0.0.1:7080");
    let job = cluster.submit("-n 1000 --checkpoint-every 1h --savepoint-every 1h sleep 1000", &[]);
    job.await_running();
    let browser = Browser::start(&host);
    browser.open("http://127.0.0.1:7080/jobs/1");
    cluster.run("chaos kill:rank=990,kill:rank/every=200ms/times=10").output();
    wait_until("it shows the deaths", || browser.count("#overview .death") == 11);
    browser.evaluate("(document.querySelector('#pager input').value = 980, document.querySelector('#pager form').submit())");
    wait_until("it shows those ranks", || browser.text("#timeline").contains("rank 990 died"));
    assert!(browser.count("*") < 1_500);
    browser.photograph("thousand");
}
