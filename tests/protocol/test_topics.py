import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmq.errors import InputError
from fedmq.protocol.topics import (
    FROM_DEVICE,
    TO_DEVICE,
    Lane,
    Topics,
    check_device_name,
    check_prefix,
)

CHANNEL = 7
names = st.from_regex(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", fullmatch=True)
levels = st.sampled_from(["a", "é .*(", "devices", "model", "server"])
prefixes = st.lists(levels, max_size=3).map(lambda outer: "/".join([*outer, "fleet"]))


@given(prefixes, names, st.sampled_from(FROM_DEVICE + TO_DEVICE), st.integers(0, 2**19))
def test_each_topic_routes_back_to_what_made_it(prefix, name, lane, index):
    topics = Topics(check_prefix(f"{prefix}/"))
    assert topics.route(topics.device(check_device_name(name), lane)) == (lane, name)
    assert topics.route(topics.broadcast(CHANNEL, index)) == (Lane.BROADCAST, "7")
    assert topics.route(topics.manifest(CHANNEL)) == (Lane.MANIFEST, "7")
    assert topics.route(topics.server) == (Lane.SERVER, "")
    assert topics.route(topics.probe) == (Lane.PROBE, "")


@given(prefixes, prefixes, st.sampled_from(["pi", "server", "devices"]))
def test_fleets_never_take_each_others_topics(ours, theirs, name):
    other = Topics(theirs)
    for topic in (other.server, other.device(name, Lane.STATUS), other.broadcast(CHANNEL, 0)):
        assert (Topics(ours).route(topic) is not None) == (ours == theirs)


@given(st.text())
def test_a_name_from_a_topic_is_one_that_a_device_may_have(text):
    if route := Topics("p").route(f"p/devices/{text}/status"):
        assert check_device_name(route.subject) == text


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "devices/pi",
        "devices/../status",
        "devices/pi/status/more",
        "devices/pi/status\n",
        "devices/pi/manifest",
        "model/1000",
        f"model/{CHANNEL}/-1",
        f"model/{CHANNEL}/12345678",
    ],
)
def test_a_near_miss_has_no_route(rest):
    assert Topics("p").route(f"p/{rest}") is None


@pytest.mark.parametrize("name", ["", "..", "-pi", "a/b", "+", "#", "pi 3", "pi\n", "é", "x" * 65])
def test_a_name_unfit_for_a_topic_a_folder_or_an_acl_is_refused(name):
    with pytest.raises(InputError, match="give 1 to 64 letters"):
        check_device_name(name)


@pytest.mark.parametrize("prefix", ["", "/", "a/+", "a/#", "$SYS", "a\0", "a\nb", "x" * 201])
def test_a_prefix_that_is_no_plain_topic_is_refused(prefix):
    with pytest.raises(InputError, match="give an MQTT topic"):
        check_prefix(prefix)


def test_a_prefix_whose_server_would_pass_for_another_fleets_device_is_refused():
    assert Topics("lab").route(Topics("lab/devices").server) == (Lane.STATUS, "server")
    with pytest.raises(InputError, match="'lab/devices' cannot be used"):
        check_prefix("lab/devices")
