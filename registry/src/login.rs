//! The credentials that `docker login` has stored, and what a registry's token server makes of them.

use std::time::Duration;

use docker_credential::{CredentialRetrievalError as Lack, DockerCredential, get_credential};
use http::{StatusCode, header::WWW_AUTHENTICATE};
use oci_client::{Reference, RegistryOperation, secrets::RegistryAuth};

/// The names of Docker Hub, and the one under which Docker stores a login to it.
const DOCKER_HUB: [&str; 3] = ["docker.io", "index.docker.io", "registry-1.docker.io"];
const DOCKER_HUB_LOGIN: &str = "https://index.docker.io/v1/";
const PATIENCE: Duration = Duration::from_secs(10);

/// The names under which a login to this registry may be stored, the likeliest first.
fn login_names(registry: &str) -> Vec<String> {
    DOCKER_HUB.contains(&registry).then_some(DOCKER_HUB_LOGIN).into_iter().chain([registry]).map(Into::into).collect()
}

pub async fn credentials(registry: &str) -> Result<RegistryAuth, String> {
    let names = login_names(registry);
    let found = tokio::task::spawn_blocking(move || look_up(&names, get_credential));
    found.await.map_err(|why| why.to_string())?
}

fn look_up(names: &[String], get: impl Fn(&str) -> Result<DockerCredential, Lack>) -> Result<RegistryAuth, String> {
    for name in names {
        match get(name) {
            Ok(DockerCredential::UsernamePassword(user, password)) => return Ok(RegistryAuth::Basic(user, password)),
            Ok(DockerCredential::IdentityToken(_)) => {
                let why =
                    "an identity token is not supported: `docker login` with a user and a password or access token";
                return Err(why.into());
            }
            Err(Lack::CredentialDecodingError | Lack::CredentialMismatchError) => {
                return Err("Docker's config.json has damaged credentials for it: run `docker login` again".into());
            }
            Err(_) => {}
        }
    }
    Ok(RegistryAuth::Anonymous)
}

/// Whether the token server refuses these credentials. The library does not tell that from a server that is down or
/// busy, so this asks again.
pub async fn is_refused(
    reference: &Reference,
    is_plain: bool,
    auth: &RegistryAuth,
    operation: RegistryOperation,
) -> bool {
    let ask = async {
        let client = reqwest::Client::builder().timeout(PATIENCE).build().ok()?;
        let scheme = if is_plain { "http" } else { "https" };
        let greeting = client.get(format!("{scheme}://{}/v2/", reference.resolve_registry())).send().await.ok()?;
        let challenges = http_auth::parse_challenges(greeting.headers().get(WWW_AUTHENTICATE)?.to_str().ok()?).ok()?;
        let parameter = |wanted: &str| {
            let mut all = challenges.iter().flat_map(|challenge| &challenge.params);
            all.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value.to_unescaped())
        };
        let actions = if operation == RegistryOperation::Push { "pull,push" } else { "pull" };
        let scope = format!("repository:{}:{actions}", reference.repository());
        let mut request =
            client.get(parameter("realm")?).query(&[("scope", Some(scope)), ("service", parameter("service"))]);
        if let RegistryAuth::Basic(user, password) = auth {
            request = request.basic_auth(user, Some(password));
        }
        Some(request.send().await.ok()?.status())
    };
    let is_passing = |status| matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT);
    ask.await.is_some_and(|status| status.is_client_error() && !is_passing(status))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_to_docker_hub_is_found_under_the_name_that_docker_gives_its_helper() {
        let helper = |name: &str| match name {
            "https://index.docker.io/v1/" => Ok(DockerCredential::UsernamePassword("sam".into(), "token".into())),
            _ => Err(Lack::NoCredentialConfigured),
        };
        assert_eq!(look_up(&login_names("docker.io"), helper), Ok(RegistryAuth::Basic("sam".into(), "token".into())));
        assert_eq!(look_up(&login_names("registry.example"), helper), Ok(RegistryAuth::Anonymous));
    }
}
