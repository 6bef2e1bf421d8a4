"""The protobuf messages of ML-Agents' API 1.5, with only the fields that ppomux uses.

Unity's own package cannot be installed beside today's protobuf, so the layouts are declared here.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

API_VERSION = "1.5.0"
SERVICE, METHOD = "communicator_objects.UnityToExternalProto", "Exchange"
OK, CLOSING = 200, 400
STEP, RESET = 0, 1

# name: (number, type). A list repeats. On the wire, a map is a list of entries, and packed floats are just bytes.
_LAYOUTS: dict[str, dict[str, tuple[int, Any]]] = {
    "Message": {"header": (1, "Header"), "output": (2, "Output"), "input": (3, "Input")},
    "Header": {"status": (1, "int32")},
    # From the game.
    "Output": {"step": (1, "StepOutput"), "hello": (2, "GameHello")},
    "GameHello": {"version": (2, "string"), "behaviors": (5, ["Behavior"]), "capabilities": (8, "Capabilities")},
    "Behavior": {"name": (7, "string"), "actions": (9, "ActionSpec")},
    "ActionSpec": {"continuous": (1, "int32"), "num_branches": (2, "int32"), "branches": (3, ["int32"])},
    "StepOutput": {"behaviors": (2, ["ReportsEntry"]), "side_channel": (3, "bytes")},
    "ReportsEntry": {"name": (1, "string"), "value": (2, "Reports")},
    "Reports": {"agents": (1, ["Report"])},
    "Report": {
        "reward": (7, "float"),
        "done": (8, "bool"),
        "interrupted": (9, "bool"),
        "id": (10, "int32"),
        "forbidden": (11, ["bool"]),
        "observations": (13, ["Observation"]),
        "group_reward": (15, "float"),
    },
    "Observation": {
        "shape": (1, ["int32"]),
        "compression": (2, "int32"),
        "png": (3, "bytes"),
        "floats": (4, "Floats"),
        "channel_mapping": (5, ["int32"]),
        "name": (8, "string"),
    },
    "Floats": {"packed": (1, "bytes")},
    # To the game.
    "Input": {"step": (1, "StepInput"), "hello": (2, "TrainerHello")},
    "TrainerHello": {
        "seed": (1, "int32"),
        "version": (2, "string"),
        "package_version": (3, "string"),
        "capabilities": (4, "Capabilities"),
        "num_areas": (5, "int32"),
    },
    "Capabilities": {
        "base": (1, "bool"),
        "concatenated_pngs": (2, "bool"),
        "channel_mapping": (3, "bool"),
        "hybrid_actions": (4, "bool"),
        "variable_length": (6, "bool"),
        "groups": (7, "bool"),
    },
    "StepInput": {"behaviors": (1, ["ActionsEntry"]), "command": (4, "int32"), "side_channel": (5, "bytes")},
    "ActionsEntry": {"name": (1, "string"), "value": (2, "Actions")},
    "Actions": {"agents": (1, ["Action"])},
    "Action": {"continuous": (6, ["float"]), "discrete": (7, ["int32"])},
}
CAPABILITIES = dict.fromkeys(_LAYOUTS["Capabilities"], True)


def _message_class() -> Any:
    file, fields = (
        descriptor_pb2.FileDescriptorProto(name="unity", syntax="proto3"),
        descriptor_pb2.FieldDescriptorProto,
    )
    for message, layout in _LAYOUTS.items():
        declared = file.message_type.add(name=message)
        for name, (number, kind) in layout.items():
            label, kind = (fields.LABEL_REPEATED, kind[0]) if isinstance(kind, list) else (fields.LABEL_OPTIONAL, kind)
            of_type = (
                {"type": "TYPE_MESSAGE", "type_name": f".{kind}"}
                if kind in _LAYOUTS
                else {"type": f"TYPE_{kind.upper()}"}
            )
            declared.field.add(name=name, number=number, label=label, **of_type)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Message"))


Message = _message_class()
