// A phone's photo is many times larger than a model can use, and says where it was taken.

const LONGEST_SIDE = 2048;

/** A JPEG or HEIC as a smaller JPEG with no metadata. Any other file, or one that cannot be read, is left as it is. */
export async function shrink(file: File): Promise<File> {
  if (!/^image\/(jpeg|hei[cf])$/.test(file.type)) return file;
  const photo = await createImageBitmap(file).catch(() => undefined);
  if (!photo) return file;
  const [scale, canvas] = [
    Math.min(LONGEST_SIDE / Math.max(photo.width, photo.height), 1),
    document.createElement("canvas"),
  ];
  [canvas.width, canvas.height] = [Math.ceil(photo.width * scale), Math.ceil(photo.height * scale)];
  canvas.getContext("2d")?.drawImage(photo, 0, 0, canvas.width, canvas.height);
  const small = await new Promise<Blob | null>((done) => canvas.toBlob(done, "image/jpeg", 0.88));
  return small
    ? new File([small], file.name.replace(/\.hei[cf]$/i, ".jpg"), { type: small.type })
    : file;
}
