// Where things go on the map. Edges stand where they are. A device's own position is never sent, so devices
// gather round their edge, in a sunflower's pattern.

const GOLDEN = Math.PI * (3 - Math.sqrt(5));
const RADIANS = Math.PI / 180;

export function seatOf(hub, index, spacing) {
  const distance = Math.sqrt((hub.core + spacing) ** 2 + spacing ** 2 * index);
  return [hub.goalX + distance * Math.cos(index * GOLDEN), hub.goalY + distance * Math.sin(index * GOLDEN)];
}

// Fits positions into the picture, the short way round the globe.
function projection(positions, width, height, margin) {
  const sum = (part) => positions.reduce((total, [, lon]) => total + part(lon * RADIANS), 0);
  const middle = Math.atan2(sum(Math.sin), sum(Math.cos)) / RADIANS;
  const unwrap = (lon) => middle + ((((lon - middle) % 360) + 540) % 360) - 180;
  const [lats, lons] = [positions.map(([lat]) => lat), positions.map(([, lon]) => unwrap(lon))];
  const span = (values) => Math.max(Math.max(...values) - Math.min(...values), 0.05);
  const centre = (values) => (Math.max(...values) + Math.min(...values)) / 2;
  const [lat0, lon0] = [centre(lats), centre(lons)], squeeze = Math.max(Math.cos(lat0 * RADIANS), 0.1);
  const room = (side) => Math.max(side - 2 * margin, side / 4);
  const scale = Math.min(room(width) / (span(lons) * squeeze), room(height) / span(lats));
  const x = (lon) => width / 2 + (lon - lon0) * squeeze * scale, y = (lat) => height / 2 - (lat - lat0) * scale;
  const step = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20].find((one) => one * squeeze * scale > 70) ?? 45;
  const lines = (at, reach, limit) => {
    const first = Math.ceil((at - reach) / step);
    const all = Array.from({ length: Math.floor((2 * reach) / step) + 1 }, (_, index) => (first + index) * step);
    return all.filter((degrees) => Math.abs(degrees) <= limit);
  };
  const name = (degrees, sides) => `${Number(Math.abs(degrees).toFixed(2))}°${degrees ? sides[+(degrees < 0)] : ""}`;
  return {
    place: ([lat, lon]) => [x(unwrap(lon)), y(lat)],
    parallels: lines(lat0, height / 2 / scale, 90).map((lat) => [y(lat), name(lat, "NS")]),
    meridians: lines(lon0, width / 2 / scale / squeeze, 540).map((lon) => [x(lon), name(((lon + 900) % 360) - 180, "EW")]),
  };
}

// Pushes overlapping hubs apart, and keeps them in the picture. Returns whether they fit.
function separate(hubs, width, height, gap) {
  const within = (value, edge, side) => (2 * edge > side ? side / 2 : Math.min(Math.max(value, edge), side - edge));
  let worst = 0;
  for (let pass = Math.min(80, 1e6 / hubs.length ** 2); pass >= 1; pass--) {
    worst = 0;
    hubs.forEach((a, index) => {
      for (let other = 0; other < index; other++) {
        const b = hubs[other], dx = a.goalX - b.goalX || Math.cos(index), dy = a.goalY - b.goalY || Math.sin(index);
        const apart = Math.hypot(dx, dy), push = (a.reach + b.reach + gap - apart) / apart;
        if (push <= 0) continue;
        worst = Math.max(worst, push * apart);
        const share = a.pin && !b.pin ? 0.15 : b.pin && !a.pin ? 0.85 : 0.5;
        a.goalX += dx * push * share; a.goalY += dy * push * share;
        b.goalX -= dx * push * (1 - share); b.goalY -= dy * push * (1 - share);
      }
    });
    for (const hub of hubs) {
      hub.goalX = within(hub.goalX, Math.max(hub.reach + 6, gap * 1.4), width);
      hub.goalY = within(hub.goalY + gap / 2, hub.reach + 10 + gap / 2, height + gap / 6) - gap / 2;
    }
  }
  return worst < 3;
}

// Sets each hub's goal and reach. The first hub is the cloud.
export function arrange(hubs, centres, width, height) {
  for (let shrink = 1; ; shrink *= 0.88) {
    const plan = attempt(hubs, centres, width, height, shrink);
    if (plan.fits || shrink < 0.5 || !plan.labelled) return plan;
  }
}

function attempt(hubs, centres, width, height, shrink) {
  const labelled = hubs.length <= (width < 500 ? 9 : 25), devices = hubs.reduce((sum, hub) => sum + hub.seats.length, 0);
  const core = labelled ? 13 : Math.max(Math.min(Math.sqrt((width * height) / hubs.length) / 12, 8), 1);
  const fitting = Math.sqrt(((hubs.some((hub) => hub.position) ? 0.15 : 0.24) * width * height) / (Math.PI * Math.max(devices, 1)));
  const largest = Math.max(...hubs.map((hub) => hub.seats.length), 1);
  const spacing = shrink * Math.min(13, fitting, (0.36 * Math.min(width, height)) / Math.sqrt(largest));
  hubs.forEach((hub, index) => {
    hub.core = index ? core : 20;
    hub.reach = hub.seats.length ? Math.sqrt((hub.core + spacing) ** 2 + spacing ** 2 * hub.seats.length) + spacing / 2 + 2 : hub.core;
  });
  const positions = [...hubs.map((hub) => hub.position).filter(Boolean), ...centres];
  const margin = Math.max(...hubs.map((hub) => hub.reach)) + 30;
  const globe = positions.length ? projection(positions, width, height, margin) : null;
  const loose = hubs.slice(1).filter((hub) => !hub.position), turn = width > height && loose.length < 3 ? Math.PI : -Math.PI / 2;
  loose.forEach((hub, index) => {
    const many = loose.length > 10, out = many ? Math.sqrt((index + 1) / loose.length) : 0.85;
    const angle = many ? index * GOLDEN : turn + (2 * Math.PI * (index + (loose.length > 2 && loose.length % 2 === 0) / 2)) / loose.length;
    hub.goalX = width / 2 + out * Math.cos(angle) * Math.max(width / 2 - margin, width / 4);
    hub.goalY = height / 2 + out * Math.sin(angle) * (height / 2 - hub.reach);
  });
  [hubs[0].goalX, hubs[0].goalY] = [width / 2, height / 2];
  for (const hub of hubs) {
    hub.pin = hub.position && globe.place(hub.position);
    if (hub.pin) [hub.goalX, hub.goalY] = hub.pin;
  }
  return { spacing, labelled, globe, fits: separate(hubs, width, height, labelled ? 36 : 2) };
}
