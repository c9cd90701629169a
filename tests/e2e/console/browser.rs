//! Headless Chromium, through the WebDriver protocol.

use std::{os::unix::process::CommandExt as _, process::Command};

use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use serde_json::{Value, json};
use wvm::local::free_port;

use crate::{harness::*, servers::serve};

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1280,900";

pub struct Browser<'a> {
    fleet: &'a TestFleet,
    session: String,
    driver: Guard,
}

impl<'a> Browser<'a> {
    pub fn start(fleet: &'a TestFleet) -> Option<Self> {
        let (chromium, driver, address) = (program(&["chromium"])?, program(&["chromedriver"])?, free_port().unwrap());
        let mut command = Command::new(driver);
        command.arg(format!("--port={}", address.port())).env("TMPDIR", &fleet.fleet.dir).process_group(0);
        let mut browser =
            Self { fleet, session: format!("http://{address}/session"), driver: serve(&mut command, address) };
        let flags: Vec<&str> = FLAGS.split(' ').chain(geteuid().is_root().then_some("--no-sandbox")).collect();
        let options = json!({"goog:chromeOptions": {"binary": chromium, "args": flags}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let made = browser.post("", json!({"capabilities": {"alwaysMatch": options}})).unwrap();
        browser.session += &format!("/{}", made["sessionId"].as_str().unwrap());
        Some(browser)
    }

    fn post(&self, path: &str, body: Value) -> Result<Value, Value> {
        self.fleet.runtime.block_on(async {
            wvm_fleet::tls::install_provider();
            let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
            let answer = client.post(format!("{}{path}", self.session)).body(body.to_string()).send().await.unwrap();
            let is_ok = answer.status().is_success();
            let value = serde_json::from_slice::<Value>(&answer.bytes().await.unwrap()).unwrap()["value"].take();
            if is_ok { Ok(value) } else { Err(value) }
        })
    }

    pub fn open(&self, url: &str) {
        self.post("/url", json!({"url": url})).unwrap();
    }

    /// The value of an expression in the page.
    pub fn value(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []})).unwrap()
    }

    /// Waits for an element, and for it to take an action: the page may be drawing it again.
    #[track_caller]
    fn act(&self, xpath: &str, action: &str, body: Value) {
        until(xpath, || {
            let found = self.post("/element", json!({"using": "xpath", "value": xpath})).ok()?;
            let id = found.as_object()?.values().next()?.as_str()?;
            self.post(&format!("/element/{id}/{action}"), body.clone()).ok()
        });
    }

    /// Clicks the last button, link or summary that has this text, which in a dialog is that of the dialog.
    #[track_caller]
    pub fn click(&self, text: &str) {
        self.act(
            &format!("(//*[self::button or self::a or self::summary][contains(., '{text}')])[last()]"),
            "click",
            json!({}),
        );
    }

    /// Types into a field, in the place of what it holds.
    #[track_caller]
    pub fn fill(&self, name: &str, text: &str) {
        let field = format!("(//*[@name='{name}'])[last()]");
        self.act(&field, "clear", json!({}));
        self.act(&field, "value", json!({"text": text}));
    }

    #[track_caller]
    pub fn choose(&self, name: &str, label: &str) {
        self.act(&format!("(//select[@name='{name}'])[last()]/option[. = '{label}']"), "click", json!({}));
    }

    pub fn back(&self) {
        self.post("/back", json!({})).unwrap();
    }

    /// Sends a command of Chromium's own protocol.
    pub fn devtools(&self, command: &str, params: Value) {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": params})).unwrap();
    }

    pub fn text(&self) -> String {
        self.value("document.body.innerText").as_str().unwrap().into()
    }

    /// One property of each element that a selector finds.
    pub fn each(&self, selector: &str, property: &str) -> Vec<String> {
        let script = format!("[...document.querySelectorAll({})].map((it) => String(it.{property}))", json!(selector));
        serde_json::from_value(self.value(&script)).unwrap()
    }

    #[track_caller]
    pub fn await_text(&self, text: &str) {
        wait_for(text, || self.text().contains(text));
    }

    /// Waits for an element that has this text, which may be in a picture.
    #[track_caller]
    pub fn await_text_in(&self, selector: &str, text: &str) {
        wait_for(&format!("{text} in {selector}"), || {
            self.each(selector, "textContent").iter().any(|it| it.contains(text))
        });
    }

    #[track_caller]
    pub fn await_element(&self, selector: &str) {
        wait_for(selector, || self.value(&format!("document.querySelector({}) !== null", json!(selector))) == true);
    }

    /// Whether the page is wider than a phone that shows it.
    pub fn overflows_a_phone(&self) -> bool {
        self.devtools(
            "Emulation.setDeviceMetricsOverride",
            json!({"width": 375, "height": 700, "deviceScaleFactor": 1, "mobile": false}),
        );
        let overflows = self.value("document.documentElement.scrollWidth > innerWidth") == true;
        self.devtools("Emulation.clearDeviceMetricsOverride", json!({}));
        overflows
    }

    /// The exceptions, failed requests and breaches of the page's policy since the last call.
    pub fn errors(&self) -> Value {
        self.post("/se/log", json!({"type": "browser"})).unwrap()
    }
}

impl Drop for Browser<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let page = self.post("/execute/sync", json!({"script": "return document.body.innerText", "args": []}));
            eprintln!("--- the page\n{page:?}");
        }
        let _ = kill_process_group(Pid::from_child(&self.driver.0), Signal::KILL);
    }
}
