"""Serves and calls the gRPC services of protos/.

A service's descriptor has its methods and their message types, so no generated stubs are needed.
"""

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
    """The gRPC address of a Unix socket. `unix://` would leave two bytes fewer for the path."""
    return "unix:" + path.replace("%", "%25").replace("?", "%3F").replace("#", "%23")


def handlers(
    service: ServiceDescriptor, methods: Mapping[str, Callable[..., Any]], name: str = ""
) -> grpc.GenericRpcHandler:
    """What a server needs to answer a service. `methods` has a function for each method's name.

    With `name`, the service is offered under that name instead of its own.
    """
    table = {}
    for method in service.methods:
        make_handler: Callable[..., Any] = grpc.unary_unary_rpc_method_handler
        if method.server_streaming:
            make_handler = grpc.unary_stream_rpc_method_handler
        table[method.name] = make_handler(
            methods[method.name],
            request_deserializer=GetMessageClass(method.input_type).FromString,
            response_serializer=GetMessageClass(method.output_type).SerializeToString,
        )
    return grpc.method_handlers_generic_handler(name or service.full_name, table)


def call(
    channel: grpc.Channel | grpc.aio.Channel,
    service: ServiceDescriptor,
    name: str,
    request: Message,
    timeout: float | None,
) -> Any:
    """Calls the method `name`. On an asyncio channel, the result has to be awaited."""
    return stub(channel, service, name)(request, timeout=timeout)


def stub(channel: grpc.Channel | grpc.aio.Channel, service: ServiceDescriptor, name: str) -> Any:
    """A function that calls the method `name` over this channel."""
    method = service.methods_by_name[name]
    make_stub: Any = channel.unary_stream if method.server_streaming else channel.unary_unary
    return make_stub(
        f"/{service.full_name}/{name}",
        request_serializer=GetMessageClass(method.input_type).SerializeToString,
        response_deserializer=GetMessageClass(method.output_type).FromString,
    )
