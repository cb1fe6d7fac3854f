//! Whose credentials reach the Auto Scaling service, and where it is.

use anyhow::{Context, Result};
use reqwest::Method;
use serde_json::Value;
use tokio::sync::OnceCell;
use url::Url;

use super::Settings;
use crate::cloud::hook::CALL_TIMEOUT;
use crate::cloud::openstack::{Client, Metadata, Profile};
use crate::http::{self, Reply};

const CATALOG_TYPE: &str = "asv1";

pub struct Access {
    client: Client,
    /// The service without its path, in place of the catalog's.
    endpoint: Option<Url>,
    base: OnceCell<Url>,
}

impl Access {
    pub fn of_the_operator(cloud: Option<&str>, region: Option<&str>, endpoint: Option<Url>) -> Result<Self> {
        endpoint.iter().try_for_each(http::check_scheme)?;
        let mut profile = Profile::of_operator(cloud)?;
        profile.set("region_name", region);
        Ok(Self { client: Client::new(profile)?, endpoint, base: OnceCell::new() })
    }

    /// Also returns the machine's id.
    pub(super) async fn of_this_machine(settings: &Settings) -> Result<(String, Self)> {
        let metadata = Metadata::new(settings.metadata_url.as_ref())?;
        let machine = metadata.machine().await.context("cannot learn which machine this is")?;
        let client = match &settings.clouds_file {
            Some(file) => {
                let mut place = Profile::default();
                place.set("project_id", machine.project_id.as_deref());
                place.set("region_name", machine.otc_region());
                Client::new(Profile::from_file(file, settings.cloud.as_deref())?.over(place))?
            }
            None => {
                let client = Client::of_agency(metadata, &machine, settings.auth_url.as_ref(), settings.tls.clone())?;
                client.project_id().await.context("without `clouds_file`, the machine needs an agency")?;
                client
            }
        };
        let client = client.impatient(CALL_TIMEOUT);
        Ok((machine.uuid, Self { client, endpoint: settings.endpoint_url.clone(), base: OnceCell::new() }))
    }

    /// `region eu-de, project 0a1b`.
    pub fn place(&self) -> String {
        self.client.place()
    }

    /// Returns a reply of any status.
    pub async fn send(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, &str)],
        body: Option<&Value>,
    ) -> Result<Reply> {
        let locate = async || match &self.endpoint {
            Some(url) => http::join(url, &["autoscaling-api", "v1", &self.client.project_id().await?]),
            None => self.client.endpoint(CATALOG_TYPE).await,
        };
        let mut url = http::join(self.base.get_or_try_init(locate).await?, path)?;
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        self.client.send(method, url, body).await
    }
}
