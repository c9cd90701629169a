//! Turns what outside senders post into events.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};
use wvm_schemas::xml;
use wvm_types::{Digest, Event, Name, Object, Time, limits, text::clip, to_json};

pub const ALERT: &str = "wvm.alert";
const ALERT_SOURCE: &str = "/alerts";

/// A webhook of Alertmanager or Grafana. Both add fields without changing `version`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Webhook {
    alerts: Vec<Object>,
    status: Option<String>,
    truncated_alerts: Option<u64>,
}

/// One event for each alert, and one more if the sender left some out.
///
/// A sender drops the whole group on a refusal, so an odd alert is mended and never refused.
pub fn alerts(body: &[u8], host: &Name, now: Time) -> Result<Vec<Event>, String> {
    let webhook: Webhook = serde_json::from_slice(body).map_err(|why| {
        format!("this is not a webhook of Alertmanager or Grafana, which has a list of `alerts`: {why}")
    })?;
    check_count(webhook.alerts.len())?;
    let event = |kind: &str, id: Digest, data: Value| {
        Event::new(kind, ALERT_SOURCE.into(), id.to_string(), now, host.clone(), data)
    };
    let alert = |alert: Object| {
        let mut data = Value::Object(alert);
        for field in ["labels", "annotations"] {
            if !data[field].is_object() {
                data[field] = json!({});
            }
        }
        data["status"] = data["status"].as_str().or(webhook.status.as_deref()).unwrap_or("firing").into();
        let of_labels = || Digest::of(&to_json(&data["labels"])).short();
        data["fingerprint"] =
            data["fingerprint"].as_str().filter(|it| !it.is_empty()).map_or_else(of_labels, str::to_owned).into();
        // Replicas may write one moment in different zones.
        data["startsAt"] = json!(data["startsAt"].as_str().and_then(|time| time.parse::<Time>().ok()));
        let id = Digest::of(&to_json(&[&data["fingerprint"], &data["startsAt"], &data["status"]]));
        let mut event = event(ALERT, id, data);
        if event.check().is_err() {
            event.data = essentials(&event.data);
        }
        event
    };
    let mut events: Vec<Event> = webhook.alerts.into_iter().map(alert).collect();
    if let Some(count @ 1..) = webhook.truncated_alerts {
        events.push(event("wvm.alerts.truncated", Digest::of(body), json!({"truncatedAlerts": count})));
    }
    Ok(events)
}

/// What is kept of an alert that is over the limit of an event.
fn essentials(alert: &Value) -> Value {
    let short = |value: &Value| value.as_str().map(|text| clip(text, 256));
    let some = |field: &str, count: usize| -> Value {
        let fields = alert[field].as_object().into_iter().flatten().take(count);
        fields.map(|(name, value)| (clip(name, 64), json!(short(value)))).collect::<Object>().into()
    };
    json!({
        "labels": some("labels", 64), "annotations": some("annotations", 16), "status": short(&alert["status"]),
        "fingerprint": short(&alert["fingerprint"]), "startsAt": alert["startsAt"], "truncated": true,
    })
}

fn check_count(count: usize) -> Result<(), String> {
    if count > limits::INGEST_EVENTS {
        return Err(format!("{count} events in one request are over the limit of {}", limits::INGEST_EVENTS));
    }
    Ok(())
}

/// CloudEvents over HTTP, in the batch, structured or binary mode. Header names are in lower case.
///
/// XML needs no headers of its own, and then has `id`.
pub fn cloud_events(
    headers: &[(&str, &str)],
    body: &[u8],
    (host, id): (&Name, &str),
    now: Time,
) -> Result<Vec<Event>, String> {
    let header = |wanted: &str| headers.iter().find(|(name, _)| *name == wanted).map(|(_, value)| *value);
    let content_type = header("content-type").unwrap_or_default().to_lowercase();
    let json = || serde_json::from_slice::<Value>(body).map_err(|why| format!("the body is not JSON: {why}"));
    let is_xml = xml::is_xml(&content_type);
    let events =
        if !is_xml && (content_type.starts_with("application/cloudevents") || header("ce-specversion").is_none()) {
            match json()? {
                Value::Array(batch) => batch,
                one => vec![one],
            }
        } else {
            let attribute = |(name, value): &(&str, &str)| {
                let value = value.strip_prefix('"').and_then(|value| value.strip_suffix('"')).unwrap_or(value);
                // Not every sender encodes, so a `%` that leads to no text stands for itself.
                let value = percent_decode_str(value).decode_utf8().unwrap_or(value.into());
                Some((name.strip_prefix("ce-")?.to_owned(), json!(value)))
            };
            let bare = [("specversion", "1.0"), ("id", id), ("source", "/ingest"), ("type", "xml")];
            let bare = bare.into_iter().filter(|_| is_xml).map(|(name, value)| (name.to_owned(), json!(value)));
            let mut event: Object = bare.chain(headers.iter().filter_map(attribute)).collect();
            match payload(body, &content_type)? {
                Some(data) => event.insert("data".into(), data),
                None => event.insert("data_base64".into(), BASE64_STANDARD.encode(body).into()),
            };
            event.extend(header("content-type").map(|value| ("datacontenttype".into(), value.into())));
            vec![event.into()]
        };
    check_count(events.len())?;
    let read = |(index, event): (usize, Value)| {
        cloud_event(event, host, now).map_err(|why| format!("event {}: {why}", index + 1))
    };
    events.into_iter().enumerate().map(read).collect()
}

fn cloud_event(mut event: Value, host: &Name, now: Time) -> Result<Event, String> {
    if event["specversion"] != "1.0" {
        return Err("a CloudEvent is an object with \"specversion\": \"1.0\", an `id`, a `source` and a `type`".into());
    }
    // A sender cannot speak for another host.
    event["host"] = json!(host);
    if event["time"].is_null() {
        event["time"] = json!(now);
    }
    let content_type = event["datacontenttype"].as_str().unwrap_or_default().to_lowercase();
    if let Some(encoded) = event["data_base64"].as_str().filter(|_| event["data"].is_null()) {
        let bytes = BASE64_STANDARD.decode(encoded).map_err(|why| format!("`data_base64` is not base64: {why}"));
        match bytes.and_then(|bytes| payload(&bytes, &content_type)) {
            Ok(data) => event["data"] = data.unwrap_or_default(),
            Err(why) if xml::is_xml(&content_type) => return Err(why),
            // The bytes are still delivered, as they came.
            Err(_) => {}
        }
    }
    let mut event: Event = serde_json::from_value(event).map_err(|why| why.to_string())?;
    // A rule may read the bytes as well as the data, as long as the event has room for both.
    if !event.data.is_null() && (xml::is_xml(&content_type) || event.check().is_err()) {
        event.attributes.remove("data_base64");
    }
    event.check_foreign().map(|()| event)
}

/// The `data` that some bytes stand for: XML, JSON or text. Other bytes have none.
fn payload(bytes: &[u8], content_type: &str) -> Result<Option<Value>, String> {
    let json = || serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes));
    let text = || str::from_utf8(bytes).ok().map(Value::from);
    Ok(match bytes {
        _ if xml::is_xml(content_type) => Some(xml::decode(bytes, content_type)?.into()),
        [] => Some(Value::Null),
        _ if content_type.contains("json") => Some(json().map_err(|why| format!("the body is not JSON: {why}"))?),
        _ if content_type.is_empty() => json().ok().or_else(text),
        _ => text(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host() -> Name {
        "here-1".parse().unwrap()
    }

    #[test]
    fn odd_alerts_are_mended_and_truncation_is_an_event() {
        let body = json!({"version": "1", "status": "firing", "truncatedAlerts": 7, "new": 1, "alerts": [
            {"labels": {"a": "b"}, "values": null, "startsAt": "2030-01-01T01:00:00+01:00", "endsAt": "0001-01-01T00:00:00Z"},
            {"status": "resolved", "fingerprint": "f", "annotations": {"log": "x".repeat(100_000)}},
        ]});
        let events = alerts(&to_json(&body), &host(), Time::default()).unwrap();
        assert_eq!(events[0].data["startsAt"], "2030-01-01T00:00:00.000Z");
        assert_eq!([&events[0].data["status"], &events[1].data["status"]], ["firing", "resolved"]);
        assert!(events.iter().all(|event| event.check().is_ok()) && events[1].data["truncated"] == true);
        assert_eq!(events[2].data["truncatedAlerts"], 7);
    }

    #[test]
    fn any_bytes_are_delivered_whole_in_either_mode() {
        let binary = [("ce-specversion", "1.0"), ("ce-id", "100%"), ("ce-source", "s"), ("ce-type", "t")];
        for (bytes, data) in [(&b"{\"n\": 1}"[..], json!({"n": 1})), (b"text", json!("text")), (b"\xff\0", Value::Null)]
        {
            let encoded = BASE64_STANDARD.encode(bytes);
            let structured =
                json!({"specversion": "1.0", "id": "100%", "source": "s", "type": "t", "data_base64": encoded});
            for (headers, body) in [(&binary[..], bytes), (&[], &to_json(&structured))] {
                let event = cloud_events(headers, body, (&host(), ""), Time::default()).unwrap().remove(0);
                assert_eq!((&event.data, event.id.as_str()), (&data, "100%"));
                assert!(!data.is_null() || event.attributes["data_base64"] == encoded);
            }
        }
    }

    #[test]
    fn the_three_modes_of_cloudevents_agree() {
        let event =
            json!({"specversion": "1.0", "id": "a b", "source": "s", "type": "t", "host": "other", "data": {"n": 1}});
        let read = |headers: &[(&str, &str)], body: Value| {
            cloud_events(headers, &to_json(&body), (&host(), "new"), Time::default())
        };
        let structured = read(&[("content-type", "application/cloudevents+json")], event.clone()).unwrap();
        assert_eq!(structured[0].host, host());
        assert_eq!(
            read(&[("content-type", "application/cloudevents-batch+json")], json!([event])).unwrap(),
            structured
        );
        let binary = [("ce-specversion", "1.0"), ("ce-id", "\"a%20b\""), ("ce-source", "s"), ("ce-type", "t")];
        assert_eq!(read(&binary, json!({"n": 1})).unwrap(), structured);
        assert!(read(&binary[..3], json!({})).unwrap_err().contains("`type`"));
    }
}
