# For a Prefect work pool, in place of `burnish schedule`. From the workspace: prefect deploy --all
# Its workers need burnish installed, and must see the workspace at the same path.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

deployments:
  - name: quickstart
    entrypoint: burnish.flows.schedule.scheduled_run
    parameters:
      workspace: "{{ $PWD }}"
      recipe: params/quickstart.yaml
      on_failure: []
      on_promotion: []
    work_pool:
      name: burnish
    concurrency_limit: 1
    triggers:
      - name: New data for quickstart
        expect: [burnish.data-changed]
        match: {prefect.resource.id: burnish.recipe.quickstart}
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
