"""Serves and calls the services of protos/, going by their descriptors."""

from collections.abc import Callable, Mapping
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

Context = Any
"""A servicer context. grpcio has no type for it that can be subscripted at run time."""

CHANNEL_OPTIONS = (
    # grpcio would send the encoded socket path as :authority, which strict servers reject.
    ("grpc.default_authority", "localhost"),
    # A shared pool would carry one channel's reconnect back-off over to the next.
    ("grpc.use_local_subchannel_pool", 1),
)


def address(path: str) -> str:
    """Not `unix://`, which leaves two bytes fewer for the path."""
    return "unix:" + path.replace("%", "%25").replace("?", "%3F").replace("#", "%23")


def handlers(
    service: ServiceDescriptor, methods: Mapping[str, Callable[..., Any]], name: str = ""
) -> grpc.GenericRpcHandler:
    table = {}
    for method in service.methods:
        kind = (
            grpc.unary_stream_rpc_method_handler
            if method.server_streaming
            else grpc.unary_unary_rpc_method_handler
        )
        table[method.name] = kind(
            methods[method.name],
            GetMessageClass(method.input_type).FromString,
            GetMessageClass(method.output_type).SerializeToString,
        )
    return grpc.method_handlers_generic_handler(name or service.full_name, table)


def call(
    channel: grpc.Channel | grpc.aio.Channel,
    service: ServiceDescriptor,
    name: str,
    request: Message,
    timeout: float | None,
) -> Any:
    return stub(channel, service, name)(request, timeout=timeout)


def stub(channel: grpc.Channel | grpc.aio.Channel, service: ServiceDescriptor, name: str) -> Any:
    method = service.methods_by_name[name]
    kind: Any = channel.unary_stream if method.server_streaming else channel.unary_unary
    return kind(
        f"/{service.full_name}/{name}",
        GetMessageClass(method.input_type).SerializeToString,
        GetMessageClass(method.output_type).FromString,
    )
