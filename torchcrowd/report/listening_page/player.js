// Showing and playing sounds. Web Audio plays an exact span at any speed, which an <audio> element does not.

const SPEEDS = [1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2];
const PAUSE_SECONDS = 0.35; // between sounds that are played in a row
const LEAD_SECONDS = 0.05; // so that the audio thread is not late for the first samples
const FADE_SECONDS = 0.003; // a span that is cut from a recording would click
const MP3_DELAY = 1105 / 32000; // seconds of silence at the start, which some browsers do not remove
const COUNTING_MILLISECONDS = 500; // between counts of the time that was heard

// Strings among the children become text nodes, so users' text is never read as markup.
function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

const spellSeconds = (seconds) => `${seconds < 10 ? Number(seconds.toPrecision(2)) : Math.round(seconds)} s`;

// One sound, with its spectrogram or else a plain bar. Times are seconds of the recording, whatever the speed.
class Sound {
  static isLoaded(number) {
    return Boolean(document.getElementById(`sound-${number}`)?.nextElementSibling);
  }

  constructor(number, description) {
    Object.assign(this, JSON.parse(document.getElementById(`sound-${number}`).textContent));
    this.length = this.span[1] - this.span[0];
    this.frame = element("div", { class: "frame" });
    this.cursor = element("div", { class: "cursor" });
    const onclick = (event) => this.playFrom(event.clientX);
    this.plot = element("div", { class: this.jpeg ? "plot" : "plot plain", onclick }, this.frame, this.cursor);
    if (this.jpeg) {
      const alt = `Spectrogram of ${description}, which lasts ${spellSeconds(this.length)}`;
      const image = element("img", { src: `data:image/jpeg;base64,${this.jpeg}`, alt });
      this.picture = element("div", { class: "picture" }, image);
      this.frame.append(this.picture);
      this.drawOn(this);
    }
    const [left, width] = [this.span[0], this.length].map((time) => (100 * time) / this.seconds);
    const { bottom, height } = this.box ?? { bottom: 0, height: 100 };
    const style = `left:${left}%;width:${width}%;bottom:${bottom}%;height:${height}%`;
    // A box of frequencies is scaled with the picture. One that only marks time fills the frame.
    if (height < 100) this.picture.append(element("div", { class: "box", style }));
    else if (width < 99.9) this.frame.append(element("div", { class: "box", style }));
  }

  // Shows the picture on the frequency axis of `reference`, which is a sound too.
  drawOn(reference) {
    const tick =
      (kind, side) =>
      ([place, text]) =>
        element("span", { class: kind, style: `${side}:${place}%`, "aria-hidden": true }, text);
    this.picture.style.height = `${(100 * this.top) / reference.top}%`;
    this.plot.replaceChildren(
      this.frame,
      ...this.times.map(tick("time", "left")),
      ...reference.frequencies.map(tick("frequency", "bottom")),
      this.cursor,
    );
  }

  playFrom(clientX) {
    const { left, width } = this.plot.getBoundingClientRect();
    const seconds = (Math.max(clientX - left, 0) / width) * this.seconds;
    // Nobody wants half a word: a click on a brief sound plays it whole.
    const [start, end] = this.span;
    const whole = end - start < 1.5 && start <= seconds && seconds <= end;
    player.play([this], whole ? this.span : [Math.min(seconds, this.seconds), this.seconds]);
  }

  decode(context) {
    if (!this.buffer) {
      const text = atob(this.mp3);
      const bytes = new Uint8Array(text.length).map((_, place) => text.charCodeAt(place));
      this.buffer = context.decodeAudioData(bytes.buffer);
    }
    return this.buffer;
  }
}

// Sounds that are to be compared get one frequency axis, which holds all of most of them.
function shareAxis(sounds) {
  const rising = sounds.filter((sound) => sound.jpeg).sort((one, other) => one.top - other.top);
  rising.forEach((sound) => sound.drawOn(rising[Math.floor(0.75 * rising.length)]));
}

const player = {
  context: null,
  speed: null, // null leaves it to each sound
  playing: null, // how to stop each sound that is playing or due

  speedOf(sound) {
    return this.speed ?? 1 / sound.slowdown;
  },

  // Each sound's own span in turn, or else this `span` of it.
  async play(sounds, span) {
    this.stop();
    const playing = (this.playing = []);
    if (navigator.audioSession) navigator.audioSession.type = "playback"; // or an iPhone on silent plays nothing
    this.context ??= new AudioContext();
    try {
      const [buffers] = await Promise.all([
        Promise.all(sounds.map((sound) => sound.decode(this.context))),
        this.context.resume(),
      ]);
      if (this.playing !== playing) return;
      let delay = 0;
      for (const [number, sound] of sounds.entries()) {
        const isLast = number === sounds.length - 1;
        delay += this.schedule(sound, buffers[number], span ?? sound.span, delay, isLast) + PAUSE_SECONDS;
      }
    } catch (error) {
      this.stop();
      announce(`This browser cannot play the sound (${error.message}). Try another.`);
    }
  },

  // Returns how long it will take.
  schedule(sound, buffer, [start, end], delay, isLast) {
    const speed = this.speedOf(sound);
    const seconds = (end - start) / speed;
    const excess = buffer.duration - sound.seconds * sound.stretch;
    const source = new AudioBufferSourceNode(this.context, { buffer, playbackRate: speed * sound.stretch });
    const when = this.context.currentTime + LEAD_SECONDS + delay;
    const fade = Math.min(FADE_SECONDS, seconds / 10);
    const volume = new GainNode(this.context, { gain: 0 });
    volume.gain.setValueAtTime(0, when).linearRampToValueAtTime(1, when + fade);
    volume.gain.setValueAtTime(1, when + seconds - fade).linearRampToValueAtTime(0, when + seconds);
    source.connect(volume).connect(this.context.destination);
    const offset = start * sound.stretch + (excess > MP3_DELAY ? MP3_DELAY : 0);
    source.start(when, offset, (end - start) * sound.stretch);

    let counted = 0;
    const count = (played = this.context.currentTime - when) => {
      const more = Math.min(played, seconds) - counted;
      if (more <= 0) return;
      counted += more;
      countHearing(more);
    };
    const timer = setInterval(() => count(), COUNTING_MILLISECONDS);
    source.onended = () => {
      count(seconds);
      if (isLast) this.stop();
    };

    const frames = [start, end].map((time) => ({ left: `${(100 * time) / sound.seconds}%`, opacity: 1 }));
    const sweep = sound.cursor.animate(frames, { delay: 1000 * (LEAD_SECONDS + delay), duration: 1000 * seconds });
    this.playing.push(() => {
      count();
      clearInterval(timer);
      source.onended = null;
      source.stop();
      sweep.cancel();
    });
    return seconds;
  },

  stop() {
    this.playing?.forEach((stop) => stop());
    this.playing = null;
  },
};
