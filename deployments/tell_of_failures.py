"""Have the Prefect server post to a webhook whenever a run of tokenmill fails or crashes.

    python tell_of_failures.py URL

The message is JSON with the key `text`, as the incoming webhooks of Slack and Mattermost take it.
"""

import sys
from contextlib import suppress

from prefect.automations import Automation
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.events.actions import SendNotification
from prefect.events.schemas.automations import EventTrigger
from prefect.settings import get_current_settings

NAME = "tokenmill-failures"

webhook = CustomWebhookNotificationBlock(
    name=NAME,
    url="{{url}}",
    secrets={"url": sys.argv[1]},  # the UI hides a secret
    json_data={"text": "{{subject}}\n{{body}}"},
)
with suppress(ValueError):  # there is none yet
    Automation.read(name=NAME).delete()
Automation(
    name=NAME,
    trigger=EventTrigger(
        expect={"prefect.flow-run.Failed", "prefect.flow-run.Crashed"},
        match_related={"prefect.resource.role": "flow", "prefect.resource.name": "tokenmill-*"},
    ),
    actions=[
        SendNotification(
            block_document_id=webhook.save(NAME, overwrite=True),
            subject="{{ flow_run.name }}: {{ flow_run.state.name }}",
            body="{{ flow_run.state.message }}\n"
            + str(get_current_settings().ui_url)
            + "/runs/flow-run/{{ flow_run.id }}",
        )
    ],
).create()
