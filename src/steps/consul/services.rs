//! Which of a node's services and proxies a step's `service` stands for.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Service {
    #[serde(rename = "Service")]
    name: String,
    #[serde(default)]
    port: u16,
    #[serde(default)]
    address: String,
    proxy: Option<Proxy>,
    #[serde(default)]
    connect: Option<Connect>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Connect {
    /// The service is in the mesh with no proxy.
    native: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Proxy {
    #[serde(rename = "DestinationServiceID")]
    destination_id: String,
    #[serde(rename = "DestinationServiceName")]
    destination_name: String,
    #[serde(rename = "LocalServicePort")]
    destination_port: u16,
    #[serde(rename = "LocalServiceAddress")]
    destination_address: String,
}

impl Service {
    /// Consul's own lookup by name ignores case.
    fn is_named(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }
}

impl Proxy {
    /// Whether `service` has the name, port and address that the proxy forwards to.
    fn fits(&self, service: &Service) -> bool {
        let is_any_address =
            service.address.is_empty() || ["", "127.0.0.1", "localhost"].contains(&&*self.destination_address);
        service.is_named(&self.destination_name)
            && service.port == self.destination_port
            && (is_any_address || service.address == self.destination_address)
    }

    /// Whether it stands in front of the service with the ID or name `wanted`. Returns `None` if that is unclear, as it
    /// can be for a proxy that does not name its instance.
    fn serves(&self, wanted: &str, services: &Services) -> Option<bool> {
        let names_instance =
            self.destination_id == wanted || services.get(&self.destination_id).is_some_and(|it| it.is_named(wanted));
        if names_instance || self.destination_name.eq_ignore_ascii_case(wanted) {
            return Some(true);
        }
        let may_be_its = match services.get(wanted) {
            Some(service) => service.is_named(&self.destination_name),
            None if services.values().any(|service| service.is_named(wanted)) => false,
            // It may have deregistered itself. A gateway has no destination.
            None => !self.destination_name.is_empty() && wanted.contains(&self.destination_name),
        };
        if !may_be_its || !self.destination_id.is_empty() {
            return Some(false);
        }
        let fitting: Vec<bool> = services.iter().filter(|(_, it)| self.fits(it)).map(|(id, _)| id == wanted).collect();
        fitting.first().copied().filter(|first| fitting.iter().all(|it| it == first))
    }
}

/// Services, by their ID.
pub type Services = BTreeMap<String, Service>;

/// The IDs of the services with that ID or name, after those of their proxies, which would keep them in the mesh.
pub fn matching(services: &Services, wanted: &str) -> Vec<String> {
    let (own, others): (Vec<_>, Vec<_>) =
        services.iter().partition(|(id, service)| *id == wanted || service.is_named(wanted));
    let serves_it = |proxy: &Proxy| proxy.serves(wanted, services) == Some(true);
    let proxies = others.iter().filter(|(_, other)| other.proxy.as_ref().is_some_and(serves_it));
    proxies.chain(&own).map(|(id, _)| (*id).clone()).collect()
}

/// The ID of a proxy that may or may not be that of `wanted`, if there is one.
pub fn unclear_proxy<'a>(services: &'a Services, wanted: &str) -> Option<&'a String> {
    let is_unclear = |proxy: &Proxy| proxy.serves(wanted, services).is_none();
    services.iter().find(|(_, it)| it.proxy.as_ref().is_some_and(is_unclear)).map(|(id, _)| id)
}

/// The ID and name of each instance of `wanted` that has no way into the mesh among `services`.
pub fn without_proxy<'a>(services: &'a Services, wanted: &str) -> Vec<(&'a str, &'a str)> {
    let has_proxy =
        |id: &str| services.values().flat_map(|it| &it.proxy).any(|it| it.serves(id, services) != Some(false));
    let needs_one = |it: &Service| it.proxy.is_none() && !it.connect.as_ref().is_some_and(|connect| connect.native);
    let own = services.iter().filter(|(id, it)| (*id == wanted || it.is_named(wanted)) && needs_one(it));
    own.filter(|(id, _)| !has_proxy(id)).map(|(id, it)| (id.as_str(), it.name.as_str())).collect()
}
