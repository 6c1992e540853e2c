// What starts the plan.

function launchParts() {
  const { launch } = report;
  const listing = (text) => html("pre", {}, text);
  if (!launch) {
    return [
      remark(
        "This plan's target has no launch of its own. `tp-plan run` executes the plan, and " +
          "`tp-plan export --to` writes a launch for other software that can run its layout.",
      ),
    ];
  }
  if (launch.obstacle) {
    const why = `${launch.target} cannot express this plan: ${launch.obstacle}.`;
    return [html("p", { class: "warning" }, why)];
  }
  const installs = `Install ${launch.installs.join("; ")}.`;
  return [
    ...[...new Set([installs, ...launch.steps])].map((step) => html("p", {}, step)),
    ...[launch, ...launch.further].flatMap(({ name, file }) => [
      html("h3", {}, `Save this as ${name}`),
      listing(file),
    ]),
    html("h3", {}, "Start it"),
    listing(launch.command),
    ...(launch.slurm ? [html("h3", {}, "Or give this to sbatch"), listing(launch.slurm)] : []),
  ];
}

section("launch", "Launch", launchParts());
